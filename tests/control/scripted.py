import asyncio

from moot.control import GenerationTask, TaskStatus, Worker


class ScriptedWorker(Worker):
    """Writes `max_tokens` tokens, one a turn of the loop. Prompt "fail" fails and "hang" never ends."""

    def __init__(self, texts=None):
        self.texts = texts and iter(texts)
        self.seen, self.running, self.most_running, self.closed = [], 0, 0, 0

    async def generate(self, task):
        self.seen.append(task.fresh())
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        task.output_tokens, task.output_str = [], next(self.texts) if self.texts else task.input_str
        try:
            for token in range(task.max_tokens or 1):
                await asyncio.sleep(0)
                task.output_tokens.append(token)
                task.generated_tokens += 1
                if task.listener:
                    task.listener(task)
            if task.input_str == "fail":
                raise KeyError("scripted failure")
            if task.input_str == "hang":
                await asyncio.Event().wait()
            task.finish_reason = "length"
        except asyncio.CancelledError:
            task.finish_reason = "abort"
            raise
        finally:
            self.running -= 1
        return TaskStatus.SUCCESS

    def shutdown(self):
        self.closed += 1

    task_handlers = {GenerationTask: generate}


def task(prompt="q", tokens=1, **fields):
    return GenerationTask(input_str=prompt, max_tokens=tokens, **fields)
