"""A checkpoint or an engine folder, opened with the options that apply to it."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from moot.core.build_config import BuildConfig
from moot.core.engine_options import EngineOptions
from moot.core.errors import describe
from moot.core.progress import Progress
from moot.engine.folder import Manifest, damaged, is_engine, read_manifest, verify
from moot.kernels.backend import Backend
from moot.models.checkpoint import Checkpoint, fetch_checkpoint, read_json
from moot.models.config import ModelConfig, read_config
from moot.models.decoder import Decoder
from moot.models.packed_weights import PackedWeights
from moot.models.weights import load_decoder


@dataclass(frozen=True)
class Source:
    folder: Path
    config: ModelConfig
    dtype: str
    """Of the stored weights, before any quantisation."""
    options: EngineOptions
    """The user's, over an engine folder's."""
    manifest: Manifest | None = None

    def decoder(self, ops: Backend, progress: Progress) -> Decoder:
        if self.manifest is None:
            return load_decoder(Checkpoint(self.folder), self.config, ops, progress)
        if self.manifest.quantization and ops.precision != "int8":
            warnings.warn(
                f"{self.folder} holds int8 weights: on {ops.device} they are widened, and stay rounded",
                stacklevel=2,
            )
        try:
            weights = PackedWeights(self.folder, self.config, self.dtype, self.manifest.precision)
            return weights.decoder(ops, progress)
        except ValueError as error:
            raise damaged(self.folder, describe(error)) from None


def open_source(model: str | Path, options: EngineOptions, progress: Progress) -> Source:
    folder = fetch_checkpoint(model, options.revision, progress, check=read_config)
    if not is_engine(folder):
        return Source(folder, read_config(folder), Checkpoint(folder).precision, options)
    manifest = read_manifest(folder)
    progress("Checking the engine", 0, 0)
    verify(folder, manifest)
    return Source(folder, read_config(folder), manifest.dtype, _over(manifest, options), manifest)


class _SmallFilesFetched(Exception):
    """Leaves a download before its weights."""


def preview_source(model: str | Path, options: EngineOptions, progress: Progress) -> Source:
    """As `open_source`, with no weights downloaded. Without them, the dtype is the one in config.json."""

    def stop(folder: Path) -> None:
        raise _SmallFilesFetched(folder)

    try:
        folder = fetch_checkpoint(model, options.revision, progress, check=stop)
    except _SmallFilesFetched as fetched:
        folder = fetched.args[0]
    else:
        if is_engine(folder) or any(folder.glob("model*.safetensors")):
            return open_source(folder, options, progress)
    config, raw = read_config(folder), read_json(folder / "config.json")
    stated = raw.get("dtype") or raw.get("torch_dtype")
    return Source(folder, config, stated if stated in ("bfloat16", "float16") else "float32", options)


def _over(manifest: Manifest, options: EngineOptions) -> EngineOptions:
    # The folder's choice of precision has been made, so only the user can ask for another.
    built = manifest.build_config.model_dump(exclude_defaults=True, exclude={"strongly_typed"})
    int8 = manifest.quantization if not options.device.startswith("cuda") else None
    return options.model_copy(
        update={
            "build_config": BuildConfig(**built | options.build_config.model_dump(exclude_unset=True)),
            "quantization": options.quantization or int8,
            "kv_cache_tokens": options.kv_cache_tokens or manifest.kv_cache_tokens,
        }
    )
