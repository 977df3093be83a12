"""This module asks a model at an OpenAI-compatible endpoint for its next answer. No text that leaves it has the key."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from runsleuth.errors import InputError, WorkError, require_extra
from runsleuth.uri_secrets import masked

Message = dict[str, str]  # has a `role` and a `content`

KEY_VARIABLE = "OPENAI_API_KEY"
URL_VARIABLE = "OPENAI_BASE_URL"
NO_KEY = "no-key-given"  # The client insists on one, which a local server does not.
SHORTEST_SECRET = 8  # A shorter key is a placeholder, such as "x", whose letters are in any text.
MOST_ERROR_CHARACTERS = 400


class Endpoint:
    """This is one model behind the official client, which retries rate limits and passing failures with a backoff.

    `request` holds further fields of each request, such as `temperature`.
    """

    def __init__(self, model: str, request: Mapping[str, Any], retries: int) -> None:
        require_extra("llm", "an llm: agent", "openai")
        import openai

        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        url = os.environ.get(URL_VARIABLE, "").strip()
        if not url and not self._key:
            raise InputError(f"llm:{model} needs {URL_VARIABLE}, such as http://127.0.0.1:8000/v1, or {KEY_VARIABLE}")
        if url and not url.lower().startswith(("http://", "https://")):
            raise InputError(f"{URL_VARIABLE} must begin with http:// or https://, as in http://127.0.0.1:8000/v1")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a character that a request's header cannot carry")
        self._client = openai.OpenAI(api_key=self._key or NO_KEY, base_url=url or None, max_retries=retries)
        self._model = model
        self._request = dict(request)
        self.url = self._without_secrets(str(self._client.base_url))

    def check_reachable(self) -> None:
        """Fail at once where nothing listens, and not after all the retries."""
        import openai

        try:
            self._client.with_options(max_retries=0, timeout=30).models.with_raw_response.list()
        except openai.APIConnectionError as error:
            raise self._failure(f"cannot be reached: {error.__cause__ or error}") from None
        except openai.APIError:
            pass  # It answers, and need not list its models.

    def answer(self, messages: Sequence[Message]) -> str:
        """Return the model's next message, which is empty if it holds no text."""
        import openai

        try:
            completion = self._client.chat.completions.create(
                model=self._model, messages=cast(Any, messages), extra_body=self._request
            )
        except (openai.APIError, ValueError) as error:
            raise self._failure(f"failed: {error}") from None  # The original error may quote the key.
        if not getattr(completion, "choices", None):
            raise self._failure(f"gave no chat completion: {completion!r}")
        content = getattr(completion.choices[0].message, "content", None)
        return self._without_key(content) if isinstance(content, str) else ""

    def _failure(self, what: str) -> WorkError:
        return WorkError(f"llm:{self._model} at {self.url} {self._without_secrets(what)[:MOST_ERROR_CHARACTERS]}")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if len(self._key) >= SHORTEST_SECRET else text

    def _without_secrets(self, text: str) -> str:
        return masked(self._without_key(text))
