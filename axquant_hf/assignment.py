"""Put each module on its format's grid, and account for the result as a `Plan`."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from .config import AXQuantConfig
from .errors import some
from .formats import FORMATS, Format
from .packed import Grid, PackedWeight, Weight
from .planning import FLOAT_BITS, Anatomy, ModulePlan, Plan, Precision, Site, resolve
from .planning.record import join_gate_up


@dataclass(frozen=True)
class Assignment:
    format: Format
    anatomy: Anatomy
    grids: dict[str, Grid]  # by path, for the modules to pack
    notes: dict[str, str]  # by path, for those that differ from what was asked

    def plan(self, source: str, revision: str | None, config: AXQuantConfig) -> Plan:
        anatomy = self.anatomy
        owners = [site for path, site in anatomy.sites.items() if anatomy.owner(path) == path]
        modules = [self._module(site) for site in owners]
        tensors = anatomy.model.state_dict()
        others = {n: tensors[n] for names in anatomy.units().values() for n in names if not anatomy.site_of(n)}
        nbytes = sum(module.nbytes for module in modules) + sum(tensor.nbytes for tensor in others.values())
        made = source, revision, self.format.name, config.method, list_modules(modules, anatomy)
        return Plan(*made, anatomy.parameters(), nbytes, config.settings(), notes=self._left_out(others))

    def _left_out(self, others: dict[str, Tensor]) -> tuple[str, ...]:
        """Some families keep their experts in parameters of their own kind, which no packed module can replace."""
        matrices = {n: t.numel() for n, t in others.items() if t.squeeze().ndim > 1 and not self.anatomy.is_vision(n)}
        if (share := sum(matrices.values()) / self.anatomy.parameters()) < 0.05:
            return ()
        return (f"{share:.0%} of the weights stay in float, in modules that cannot be packed: {some(matrices, 2)}",)

    def _module(self, site: Site) -> ModulePlan:
        note = self.notes.get(site.path, "")
        if (grid := self.grids.get(site.path)) is None:
            return _module(site, FLOAT_BITS, None, site.parameters * self.anatomy.model.config.dtype.itemsize, note)
        return _module(site, grid.bits, grid.group_size, self.format.packed_bytes(site, grid), note)


def assign(anatomy: Anatomy, config: AXQuantConfig, precisions: Mapping[str, Precision] | None = None) -> Assignment:
    """`precisions` default to what the config's widths and overrides give."""
    precisions = precisions or resolve(anatomy, config.bits, config.group_size, config.overrides)
    format, grids, notes = FORMATS[config.format], {}, {}
    for path, site in anatomy.sites.items():
        asked = precisions[path]
        if asked.bits == FLOAT_BITS or anatomy.owner(path) != path:
            continue
        grid = format.grid(site, asked, anatomy.model.config.dtype, config.symmetric)
        if isinstance(grid, str):
            notes[path] = f"stays in float: {grid}"
            continue
        grids[path] = grid
        if grid.group_size != asked.group_size:
            notes[path] = (
                f"groups of {grid.group_size}: {asked.group_size} does not divide its {site.in_features} input features"
            )
    return Assignment(format, anatomy, grids, notes)


def describe_modules(weights: Mapping[str, Weight], anatomy: Anatomy) -> list[ModulePlan]:
    """The modules among `weights` as they are, with their size in memory."""
    modules = []
    for name, weight in weights.items():
        if (site := anatomy.site_of(name)) is None:
            continue
        if isinstance(weight, PackedWeight):
            widest = max(weight.bands, key=lambda band: band.bits)
            modules.append(_module(site, widest.bits, widest.group_size, weight.nbytes))
        else:
            modules.append(_module(site, FLOAT_BITS, None, weight.nbytes))
    return modules


def list_modules(modules: list[ModulePlan], anatomy: Anatomy) -> tuple[ModulePlan, ...]:
    """Name the modules as the family's own checkpoints do: only gate and up rows that lie side by side are one."""
    stacks = [site for site in anatomy.sites.values() if site.fused_path != site.path]
    layouts = {site.path: anatomy.model.get_submodule(site.path.rpartition(".")[0]).layout for site in stacks}
    return join_gate_up(modules, {site.path: site.fused_path for site in stacks if not layouts[site.path].interleaved})


def _module(site: Site, bits: int, group_size: int | None, nbytes: int, note: str = "") -> ModulePlan:
    return ModulePlan(site.path, site.role, site.block, site.shape, bits, group_size, nbytes, note)
