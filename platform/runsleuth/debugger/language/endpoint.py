"""This module asks a model at an OpenAI-compatible endpoint for its next answer. No text that leaves it has the key."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, cast

from runsleuth.debugger.language.chat_settings import ChatSettings
from runsleuth.errors import InputError, WorkError, require_extra
from runsleuth.uri_secrets import masked

Message = dict[str, str]  # has a `role` and a `content`

KEY_VARIABLE = "OPENAI_API_KEY"
URL_VARIABLE = "OPENAI_BASE_URL"
NO_KEY = "no-key-given"  # The client insists on one, which a local server does not.
SHORTEST_SECRET = 8  # A shorter key is a placeholder, such as "x", whose letters are in any text.
MOST_ERROR_CHARACTERS = 400
# The client sends a URL's password in this form, and a server may echo it.
BASIC_CREDENTIALS = re.compile(r"(?<=Basic )[\w+/=]+")


@dataclass(frozen=True)
class Answer:
    """This is one message of the model's, with the endpoint's word for why it ended."""

    text: str
    finish_reason: str | None

    @property
    def is_cut_off(self) -> bool:
        """Say whether the endpoint ended the answer before the model did."""
        return self.finish_reason in ("length", "content_filter")


class Endpoint:
    """This is one model behind the official client, which retries rate limits and passing failures with a backoff.

    `warn` is told of each such failure and given its text, since the retries can take minutes.
    """

    def __init__(self, model: str, settings: ChatSettings, warn: Callable[[str, str], None]) -> None:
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
        self._client = openai.OpenAI(
            api_key=self._key or NO_KEY,
            base_url=url or None,
            max_retries=settings.retries,
            timeout=settings.timeout,
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [self._note_passing_failure]}),
        )
        self._model = model
        self._settings = settings
        self._warn = warn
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

    def answer(self, messages: Sequence[Message]) -> Answer:
        """Return the model's next message, which is empty if it holds no text."""
        import openai

        try:
            completion = self._client.chat.completions.create(
                model=self._model, messages=cast(Any, messages), extra_body=self._settings.request
            )
        except openai.NotFoundError as error:
            raise self._failure(f"has no such model, or its URL lacks an ending such as /v1: {error}") from None
        except (openai.APIError, ValueError) as error:
            raise self._failure(f"failed: {error}") from None  # The original error may quote the key.
        if not getattr(completion, "choices", None):
            raise self._failure(f"gave no chat completion: {getattr(completion, 'error', None) or completion!r}")
        choice = completion.choices[0]
        return Answer(self._without_key(_text_of(getattr(choice.message, "content", None))), choice.finish_reason)

    def _note_passing_failure(self, response: Any) -> None:
        is_retried = response.status_code == HTTPStatus.TOO_MANY_REQUESTS or response.is_server_error
        if is_retried and response.request.method == "POST":
            response.read()
            said = self._without_secrets(" ".join(response.text.split()))[:MOST_ERROR_CHARACTERS]
            self._warn(f"gets status {response.status_code}, and retries up to {self._settings.retries} times", said)

    def _failure(self, what: str) -> WorkError:
        return WorkError(f"llm:{self._model} at {self.url} {self._without_secrets(what)[:MOST_ERROR_CHARACTERS]}")

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if len(self._key) >= SHORTEST_SECRET else text

    def _without_secrets(self, text: str) -> str:
        return masked(BASIC_CREDENTIALS.sub("***", self._without_key(text)))


def _text_of(content: Any) -> str:
    """Return a message's text, which some endpoints give in parts. Half of a character could not be sent back."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if isinstance(part, dict) and part.get("type") == "text")
    return str(content or "").encode(errors="replace").decode()
