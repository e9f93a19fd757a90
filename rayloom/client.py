"""What all the views of one app share: the sender, the adapters, and the duty to end it."""

import asyncio
import atexit
import hashlib
import os
import secrets
import tempfile
import threading
import weakref
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

from rayloom.errors import AppError
from rayloom.launch import is_one_machine, launch
from rayloom.params import LoRARequest
from rayloom.sender import OPEN_PER_ENGINE, Sender, submit, wait_for
from rayloom.transports import ByHandle, ByHttp


class Client:
    """A copy in another process can send requests, but does not own the app."""

    def __init__(
        self,
        sender: Sender,
        adapter_folder: str | None = None,
        tokenizer_options: dict[str, Any] | None = None,
        at_the_end: ExitStack | None = None,
    ) -> None:
        self.sender, self._adapter_folder = sender, adapter_folder
        self.tokenizer_options = tokenizer_options or {}
        self._adapter_names: dict[LoRARequest, str] = {}
        self._end = weakref.finalize(self, _end, os.getpid(), sender, at_the_end or ExitStack())
        # Ray's own exit handler is older than this one, and so runs after it.
        atexit.register(self._end)

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self.sender, self._adapter_folder, self.tokenizer_options)

    @classmethod
    def start(cls, settings: dict[str, Any], max_concurrency: int | None) -> Self:
        # With a key, nobody else on a cluster can use it. The statistics would break up the bar.
        settings = {"api_key": secrets.token_hex(16), "disable_log_stats": True, **settings}
        with ExitStack() as at_the_end:
            folder = None
            if settings.get("enable_lora") and not settings.get("lora_dir") and is_one_machine():
                folder = at_the_end.enter_context(tempfile.TemporaryDirectory(prefix="rayloom-"))
                settings["lora_dir"] = folder
            connect, most_engines = launch(settings, at_the_end)
            key = keys if isinstance(keys := settings["api_key"], str) else keys[0]
            if max_concurrency is None:
                max_concurrency = OPEN_PER_ENGINE * most_engines
            sender = Sender(connect, key, max_concurrency)
            return cls(sender, folder, _tokenizer_options(settings), at_the_end.pop_all())

    @classmethod
    def join(cls, target: Any, key: str, max_concurrency: int) -> Self:
        if isinstance(target, str) and "://" in target:
            client = cls(Sender(partial(ByHttp, target), key, max_concurrency))
            wait_for(client.sender.check())
            return client
        from ray import serve
        from ray.serve.handle import DeploymentHandle

        if isinstance(target, str):
            target = _ingress_of(target)
        if not isinstance(target, DeploymentHandle):
            advice = ", so run it first" * isinstance(target, serve.Application)
            raise TypeError(f"connect takes a URL, an app's name or a handle{advice}")
        return cls(Sender(partial(ByHandle, target), key, max_concurrency))

    def close(self) -> None:
        atexit.unregister(self._end)
        self._end()

    async def name_of(self, adapter: LoRARequest) -> str:
        """The name under which the app serves it, from now on if it has not so far."""
        if not adapter.lora_path:
            return adapter.lora_name
        if adapter not in self._adapter_names:
            self._adapter_names[adapter] = await self._add(adapter)
        return self._adapter_names[adapter]

    async def _add(self, adapter: LoRARequest) -> str:
        name, path = adapter.lora_name, os.fspath(adapter.lora_path)
        if self._adapter_folder:
            return await asyncio.to_thread(_link, self._adapter_folder, path)
        listed = (await self.sender.ask("/v1/models"))["data"]
        if not any(one["id"] == name and one["root"] in (path, _absolute(path)) for one in listed):
            await self.sender.ask("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        return name


def _ingress_of(app_name: str) -> Any:
    import ray
    from ray import serve

    try:
        if not ray.is_initialized():
            ray.init("auto")  # Serve would start a Ray if it found none.
        return serve.get_deployment_handle("Ingress", app_name)
    except (ConnectionError, KeyError, serve.exceptions.RayServeException) as error:
        advice = "a URL starts with http:// or https://"
        raise AppError(f"found no Rayloom app named {app_name!r}, and {advice}: {error}") from None


def _tokenizer_options(settings: dict[str, Any]) -> dict[str, Any]:
    tokenizer = settings.get("tokenizer")
    revision = None if tokenizer else settings.get("revision")
    options = {
        "pretrained_model_name_or_path": tokenizer,
        "revision": settings.get("tokenizer_revision") or revision,
        "trust_remote_code": settings.get("trust_remote_code"),
        "cache_dir": settings.get("download_dir"),
    }
    return {name: value for name, value in options.items() if value}


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _link(folder: str, path: str) -> str:
    """The app serves each link in its `lora_dir`. As in vLLM, a path may be a name on the hub."""
    if not os.path.isdir(target := _absolute(path)):
        from huggingface_hub import snapshot_download

        try:
            target = snapshot_download(path)
        except (OSError, ValueError) as error:
            problem = f"lora_path {path!r} is no folder, and no adapter on the hub"
            raise ValueError(problem) from error
    if not Path(target, "adapter_config.json").is_file():
        raise ValueError(f"lora_path {path!r} has no adapter_config.json")
    link = Path(folder, f"adapter-{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}")
    with suppress(FileExistsError):
        link.symlink_to(target)
    return link.name


def _end(owner: int, sender: Sender, at_the_end: ExitStack) -> None:
    if os.getpid() != owner:
        at_the_end.pop_all()
        return
    with at_the_end:
        closing = submit(sender.close())
        # The garbage collector may call this on the sender's own thread.
        if threading.current_thread().name != "rayloom":
            closing.result()
