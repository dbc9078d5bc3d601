"""Runs Megatron-Core on a CPU. A rank that has a GPU never imports this module."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

# Only loaded modules get the view, and megatron imports some of these late.
_MODULES = ("models.gpt", "optimizer")
_FACTORIES = ("tensor", "empty", "empty_like", "zeros", "ones")


class _View:
    """A module with some attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        vars(self).update(replaced, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _for_megatron(method: str, replacement: Callable[..., Any]) -> None:
    """A view cannot reach tensor methods, so these look at who calls them."""
    original = getattr(torch.Tensor, method)

    @functools.wraps(original)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return (replacement if caller.startswith("megatron.") else original)(*args, **kwargs)

    setattr(torch.Tensor, method, dispatch)


def _cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizers compare `tensor.type()` with names such as "torch.cuda.FloatTensor"."""
    result = tensor.type(*args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _to_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """All-to-all refuses tensors as split sizes, and megatron converts only CUDA ones."""
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def _all_gather_in_place(whole: torch.Tensor, _: torch.Tensor, group: Any, async_op: bool) -> None:
    """gloo's all-gather would copy the whole buffer, in which each rank's part already lies."""
    for rank, part in enumerate(whole.chunk(group.size())):
        torch.distributed.broadcast(part, group=group, group_src=rank)


@functools.cache
def install() -> None:
    """Give megatron's modules, and no others, a `torch` whose CUDA device is the CPU."""
    for name in _MODULES:
        importlib.import_module(f"megatron.core.{name}")
    # CPU work is in order already, so the one stream and its events do nothing.
    event = SimpleNamespace(synchronize=lambda: None)
    stream = SimpleNamespace(record_event=lambda: event)
    cuda = _View(
        torch.cuda,
        current_device=lambda: torch.device("cpu"),
        synchronize=lambda *_: None,
        manual_seed=torch.manual_seed,
        get_rng_state=torch.get_rng_state,
        Stream=lambda *_, **__: stream,
        current_stream=lambda *_: stream,
        stream=contextlib.nullcontext,
    )
    view = _View(torch, cuda=cuda, **{n: _on_cpu(getattr(torch, n)) for n in _FACTORIES})
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = view
    # The random-state tracker forks the CPU generator.
    vars(sys.modules["megatron.core.tensor_parallel.random"]).update(
        _get_cuda_rng_state=lambda *_, **__: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *_, **__: torch.set_rng_state(state),
    )
    vars(sys.modules["megatron.core.transformer.moe.token_dispatcher"]).update(
        maybe_move_tensor_to_cpu=_to_host
    )
    vars(sys.modules["megatron.core.distributed.param_and_grad_buffer"]).update(
        dist_all_gather_func=_all_gather_in_place
    )
    _for_megatron("cuda", lambda tensor, *_, **__: tensor)
    _for_megatron("type", _cuda_type)
    # Process-wide: megatron wraps small functions in torch.compile, which is slow to start.
    torch.compiler.set_stance("force_eager")
