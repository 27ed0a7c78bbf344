"""A model's folder: its config, and which file holds each tensor."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ..tensor_files import Header, TensorFile

_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class ModelFolder:
    """A shard is opened when one of its tensors is asked for, so the others may be absent."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if (main := self.path / "refs" / "main").is_file():  # a model in Hugging Face's cache
            self.path = self.path / "snapshots" / main.read_text("utf-8").strip()
        if not (self.path / "config.json").exists():
            raise FileNotFoundError(
                f"{self.path / 'config.json'} does not exist; expected a model's folder on this"
                " machine, such as huggingface_hub.snapshot_download() gives"
            )
        self.config = _read_object(self.path / "config.json")
        self._open: dict[str, TensorFile] = {}
        self.files = self._find_tensors()

    def _find_tensors(self) -> dict[str, str]:
        """The name of each tensor's file. One file goes before an index, as in transformers."""
        if os.path.lexists(self.path / _ONE_FILE):
            return dict.fromkeys(self._file(_ONE_FILE).tensors, _ONE_FILE)
        if not os.path.lexists(self.path / _INDEX):
            patterns = ("*.safetensors", "*.bin", "*.pt*", "*.gguf", "*.pdparams")
            others = sorted(one.name for pattern in patterns for one in self.path.glob(pattern))
            found = f", but has {others[0]}" if others else ""
            raise FileNotFoundError(f"{self.path} has neither {_ONE_FILE} nor {_INDEX}{found}")
        files = _read_object(self.path / _INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(one, str) for one in files.values()):
            raise ValueError(f"{self.path / _INDEX} has no weight_map from tensors to files")
        return files

    def _file(self, name: str) -> TensorFile:
        if name not in self._open:
            self._open[name] = TensorFile(self.path / name)
        return self._open[name]

    def header(self, name: str) -> Header:
        if name not in self.files:
            raise ValueError(f"the model in {self.path} lacks {name}")
        file = self._file(self.files[name])
        if name not in file.tensors:
            raise ValueError(f"{file.path} lacks {name}, which {_INDEX} places there")
        return file.tensors[name]

    def read(self, name: str, index: tuple[int, ...] = ()) -> NDArray[Any]:
        return self._file(self.files[name]).read(name, index)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds a {type(found).__name__}; expected a JSON object")
    return found
