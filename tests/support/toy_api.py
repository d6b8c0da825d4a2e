"""A whole API in one module. It shouts the model's answer to a text, and has shapes of its own."""

from mercury_engines import Sampling
from mercury_serve.gateway.core.handler import Handler, Work
from mercury_serve.gateway.core.reply import ChoiceDelta, Reply, Usage
from mercury_serve.gateway.core.request_group import OutputReader
from mercury_serve.protocol.messages import Message
from mercury_serve.protocol.replica import ReplicaRequest
from mercury_serve.protocol.requests import ModelRequest


class ShoutRequest(ModelRequest):
    text: str
    stream: bool = False


class ShoutReader(OutputReader):
    tokens = 0

    async def read(self, output, tenant):
        self.tokens += len(output.pieces)
        return ChoiceDelta(
            self.index,
            output.stats,
            content=output.text.upper(),
            completion_tokens=self.tokens,
            finish_reason=output.finish_reason,
        )


class ShoutReply(Reply):
    id_prefix = "shout-"

    def whole(self):
        usage = {"heard": self.usage().prompt, "shouted": self.usage().completion}
        return {"id": self.id, "shout": self.choices[0].content, "usage": usage}

    def chunks(self, delta):
        self.add(delta)
        return [{"more": delta.content}]


class ShoutHandler(Handler[ShoutRequest]):
    body_type = ShoutRequest

    def work(self, model, key, origin):
        prompt = model.text.tokenizer.encode_chat([Message(role="user", content=self.body.text)])
        reply = ShoutReply(model, [len(prompt)])
        request = ReplicaRequest(
            id=reply.id,
            prompt=prompt,
            sampling=Sampling(max_new_tokens=16),
            stream=self.streams,
            **origin._asdict(),
        )
        return Work(reply, [(request, ShoutReader(0))], [self.body.text])

    @property
    def streams(self):
        return self.body.stream

    @staticmethod
    def error_body(error):
        return {"oops": error.code}

    @staticmethod
    def read_usage(usage):
        return Usage(usage["heard"], 0, usage["shouted"]).as_chat() if "heard" in usage else None
