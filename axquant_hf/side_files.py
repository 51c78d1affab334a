"""The files that travel with the weights: tokenizer, chat template, generation and processor settings, licence."""

import shutil
from fnmatch import fnmatch
from pathlib import Path

from .checkpoint import Repository
from .formats import FORMATS

_KEPT = (
    "*.json",
    "*.jinja",
    "*.txt",
    "*.model",
    "*.tiktoken",
    "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "NOTICE*",
    "*POLICY*",
)
# What describes the source's weights, and would be false of the new ones.
_DROPPED = (
    "config.json",
    "*.index.json",
    "axquant_*.json",
    "quantiz*_config.json",
    "hf_quant_config.json",
    "adapter_config.json",
)
_TEMPLATES = "additional_chat_templates/*.jinja"


def copy_side_files(repository: Repository, folder: Path) -> None:
    # The Hub's patterns match across folders. This leaves out the likes of onnx/ and original/, but not the templates.
    repository.fetch([*_KEPT, _TEMPLATES], ignore=["[!a]*/*"])
    dropped = (*_DROPPED, ".*", *(name for format in FORMATS.values() for name in format.side_files))
    for pattern in (*_KEPT, _TEMPLATES):
        for path in repository.folder.glob(pattern):
            if path.is_file() and not any(fnmatch(path.name, name) for name in dropped):
                target = folder / path.relative_to(repository.folder)
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
