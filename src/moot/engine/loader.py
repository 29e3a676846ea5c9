"""From a model's name and the options to a running engine."""

from pathlib import Path

from moot.cache.continuous import ContinuousCache
from moot.cache.paged import PagedCache
from moot.cache.table import Cache
from moot.core.build_config import BuildConfig, KVCacheType
from moot.core.engine_info import EngineInfo
from moot.core.engine_options import EngineOptions
from moot.core.progress import Progress, no_progress
from moot.engine import memory_plan
from moot.engine.client import EngineClient
from moot.engine.devices import open_backend
from moot.engine.drafts import Drafter
from moot.engine.engine import Engine
from moot.engine.intake import Intake
from moot.engine.limits import Limits
from moot.engine.runner import Runner
from moot.engine.scheduler import Scheduler
from moot.engine.thread import EngineThread
from moot.kernels.backend import Backend
from moot.models.checkpoint import Checkpoint, fetch_checkpoint
from moot.models.config import read_config
from moot.models.decoder import Decoder
from moot.models.weights import load_decoder
from moot.sampling.sampler import Sampler
from moot.text.tokenizer import Tokenizer


def start_engine(model: str | Path, options: EngineOptions, progress: Progress = no_progress) -> EngineClient:
    return EngineThread(load_engine(model, options, progress))


def load_engine(model: str | Path, options: EngineOptions, progress: Progress = no_progress) -> Engine:
    folder = fetch_checkpoint(model, options.revision, progress, check=read_config)
    config, checkpoint, tokenizer = read_config(folder), Checkpoint(folder), Tokenizer.load(folder)
    ops = open_backend(options, checkpoint.precision, progress)
    memory_plan.require_room_for_weights(memory_plan.weight_bytes(config, ops.dtype, ops.precision), ops)
    return assemble(str(model), load_decoder(checkpoint, config, ops, progress), tokenizer, ops, options)


def assemble(
    name: str, decoder: Decoder, tokenizer: Tokenizer, ops: Backend, options: EngineOptions
) -> Engine:
    config = decoder.config
    build = options.build_config.resolved(config.max_positions)
    widest = Limits.of(build, build.max_batch_size * build.max_beam_width, ops.page_size, ops.prefill_chunk)
    step = memory_plan.step_bytes(config, widest.prefill_tokens + widest.slots, widest.logit_rows)
    pages = memory_plan.cache_pages(config, ops, options.kv_cache_tokens, step)
    limits = Limits.of(build, pages, ops.page_size, ops.prefill_chunk)
    known_end = tokenizer.eos_token_id is not None and tokenizer.eos_token_id < config.vocab_size
    info = EngineInfo(
        model=name,
        device=str(ops.device),
        precision=ops.precision,
        vocab_size=config.vocab_size,
        max_seq_len=limits.max_length,
        kv_cache_tokens=pages * ops.page_size,
        eos_token_ids=tuple(dict.fromkeys([tokenizer.eos_token_id] * known_end + list(config.eos_token_ids))),
        sampling_defaults=config.sampling_defaults,
    )
    sampler = Sampler(
        ops,
        limits.slots,
        limits.logit_rows,
        info.max_seq_len,
        info.vocab_size,
        options.logits_processors,
        name,
    )
    drafter = Drafter(build.max_draft_len) if build.max_draft_len and not sampler.has_plugins else None
    soft_limit = (
        None if options.kv_cache_tokens else ops.idle_cache_bytes // memory_plan.page_bytes(config, ops)
    )
    return Engine(
        info,
        tokenizer,
        Intake(info, build, config.hidden_size, tokenizer, sampler),
        Scheduler(_cache(build, pages, ops.page_size, soft_limit), limits),
        Runner(ops, decoder, sampler, pages, limits, build),
        drafter,
        overlap=ops.overlaps and drafter is None and not sampler.has_plugins,
    )


def _cache(build: BuildConfig, pages: int, page_size: int, soft_limit: int | None) -> Cache:
    if build.kv_cache_type is KVCacheType.CONTINUOUS:
        return ContinuousCache(pages, page_size)
    return PagedCache(pages, page_size, soft_limit)
