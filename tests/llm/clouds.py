"""The strict servers behind each cloud's paths and framing, and a token service for their sign-ins."""

import hashlib
import hmac
import json
import re
import struct
import time
import zlib
from base64 import b64encode
from dataclasses import replace
from urllib.parse import quote, unquote

from harness.testing.servers import ChatServer, MessagesServer, ResponsesServer
from harness.testing.servers.http import HttpResponse, HttpServer

AWS_SECRET = "not-a-real-secret"
TOKEN = "not-a-real-token"


class Tokens(HttpServer):
    """Answers as Google's token endpoint does, and as Azure's for a managed identity."""

    def __init__(self):
        super().__init__()
        self.paths = []
        self.revoked = False

    async def respond(self, path, headers, body):
        self.paths.append(unquote(path))
        if self.revoked:
            return HttpResponse(400, [b'{"error": "invalid_grant", "error_description": "Revoked."}'])
        token = {"access_token": TOKEN, "expires_in": 3600, "expires_on": int(time.time()) + 3600}
        return HttpResponse(200, [json.dumps({**token, "token_type": "Bearer", "resource": "r"}).encode()])


class Front:
    """Checks the path, and notes who signed each request."""

    route: str
    signers: tuple[str, ...] = ()

    async def respond(self, path, headers, body):
        found = re.fullmatch(self.route, unquote(path))
        assert found, path
        assert "canary" not in str(headers), "another provider's key was sent"
        authorization = headers.get("x-api-key") or headers["authorization"]
        signed = authorization.startswith("AWS4")
        self.signers += (_check_sigv4(path, headers, body) if signed else authorization.split()[-1],)
        return await super().respond(self.path, headers, self.plain_body(json.loads(body), found))

    def plain_body(self, body, found):
        return json.dumps(body).encode()


class Bedrock(Front, MessagesServer):
    route = r"/model/(.+)/invoke-with-response-stream"

    def plain_body(self, body, found):
        assert body.pop("anthropic_version")
        assert not {"model", "stream"} & set(body)
        return json.dumps({**body, "model": found[1], "stream": True}).encode()

    def error(self, fault):
        return {"message": fault.message}

    async def respond(self, path, headers, body):
        response = await super().respond(path, headers, body)
        if response.status != 200:
            return response
        frames = [_frame(chunk.partition(b"data: ")[2]) for chunk in response.chunks]
        return replace(
            response, chunks=frames, headers={"content-type": "application/vnd.amazon.eventstream"}
        )


class BedrockOpenAI(Front, ResponsesServer):
    route = "/responses"


class Vertex(Front, MessagesServer):
    route = r"/v1/projects/farm/locations/us-east5/publishers/anthropic/models/(.+):streamRawPredict"

    def plain_body(self, body, found):
        assert body.pop("anthropic_version")
        assert "model" not in body
        return json.dumps({**body, "model": found[1]}).encode()


class VertexChat(Front, ChatServer):
    route = "/chat/completions"


class Azure(Front, ResponsesServer):
    route = "/openai/v1/responses"

    def plain_body(self, body, found):
        assert body["include"] == ["reasoning.encrypted_content"]
        return super().plain_body(body, found)


class AzureChat(Front, ChatServer):
    route = "/openai/v1/chat/completions"


class AzureAnthropic(Front, MessagesServer):
    route = "/anthropic/v1/messages"


CLOUDS = {
    "bedrock": Bedrock,
    "bedrock-openai": BedrockOpenAI,
    "vertex": Vertex,
    "vertex-chat": VertexChat,
    "azure": Azure,
    "azure-chat": AzureChat,
    "azure-anthropic": AzureAnthropic,
}


def _frame(event):
    """One message of an AWS event stream."""
    if "type" in json.loads(event):
        names = {":message-type": "event", ":event-type": "chunk"}
        event = json.dumps({"bytes": b64encode(event).decode()}).encode()
    else:
        names = {":message-type": "exception", ":exception-type": "modelStreamErrorException"}
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for name, value in {**names, ":content-type": "application/json"}.items()
    )
    prelude = struct.pack(">II", 16 + len(headers) + len(event), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + event
    return message + struct.pack(">I", zlib.crc32(message))


def _check_sigv4(path, headers, body):
    """Verify the signature over what arrived. Returns the key's id and the region."""
    pattern = r"Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
    key_id, scope, names, signature = re.search(pattern, headers["authorization"]).groups()
    lines = [f"{name}:{' '.join(headers[name].split())}" for name in names.split(";")]
    canonical = "\n".join(["POST", quote(path), "", *lines, "", names, hashlib.sha256(body).hexdigest()])
    key = f"AWS4{AWS_SECRET}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    text = ["AWS4-HMAC-SHA256", headers["x-amz-date"], scope, hashlib.sha256(canonical.encode()).hexdigest()]
    assert hmac.digest(key, "\n".join(text).encode(), "sha256").hex() == signature
    return f"{key_id} {scope.split('/')[1]}"
