"""Upload the bundled Space, and point it at the index."""

from pathlib import Path

from huggingface_hub import HfApi

from .hub import patient, writing_owner
from .index import Index
from .settings import Settings

_VARIABLE = "AXQUANT_INDEX"


@patient
def deploy(folder: Path, settings: Settings) -> str:
    if not (folder / "app.py").is_file():
        raise FileNotFoundError(f"{folder} has no app.py; make it with space/bundle.py")
    api, owner = HfApi(), writing_owner(settings)
    space, index = f"{owner}/{settings.space}", Index(owner, settings.index).repo
    api.create_repo(space, repo_type="space", space_sdk="gradio", exist_ok=True)
    variables = api.get_space_variables(space)
    if _VARIABLE not in variables and any(
        name.endswith(".py") for name in api.list_repo_files(space, repo_type="space")
    ):
        raise FileExistsError(f"The Space {space} holds another app; set `space` in the config to a new name")
    if _VARIABLE not in variables or variables[_VARIABLE].value != index:
        api.add_space_variable(space, _VARIABLE, index)
    api.upload_folder(
        repo_id=space, repo_type="space", folder_path=folder, delete_patterns="*", commit_message="Deploy"
    )
    return space
