"""/tokenize and /detokenize"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from moot.server.prompts import check_token_ids, render
from moot.server.protocol import DetokenizeBody, TokenizeChatBody, TokenizeTextBody
from moot.server.service import Service
from moot.server.transport import Json, Reply


@asynccontextmanager
async def tokenize(service: Service, fields: Json) -> AsyncIterator[Reply]:
    body = (
        TokenizeChatBody.model_validate(fields)
        if "messages" in fields
        else TokenizeTextBody.model_validate(fields)
    )
    service.check_model(body.model)
    tokenizer = service.engine.tokenizer

    def work() -> Json:
        text = body.prompt if isinstance(body, TokenizeTextBody) else render(tokenizer, body)
        tokens = tokenizer.encode(text, body.add_special_tokens)
        return {
            "count": len(tokens),
            "max_model_len": service.engine.info.max_seq_len,
            "tokens": tokens,
            "token_strs": tokenizer.hf.convert_ids_to_tokens(tokens) if body.return_token_strs else None,
        }

    with service.admission.request():
        yield await asyncio.to_thread(work)


@asynccontextmanager
async def detokenize(service: Service, fields: Json) -> AsyncIterator[Reply]:
    body = DetokenizeBody.model_validate(fields)
    service.check_model(body.model)
    check_token_ids(service.engine, body.tokens, "tokens")
    with service.admission.request():
        yield {"prompt": await asyncio.to_thread(service.engine.tokenizer.decode, body.tokens)}
