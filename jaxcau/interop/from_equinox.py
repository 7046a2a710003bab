"""An Equinox module as a layer."""

import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import equinox as eqx
import jax

import jaxcau
from jaxcau.aliases import PyTree
from jaxcau.interop.modes import hold_in_evaluation, is_partly_training
from jaxcau.interop.packing import Module, pack
from jaxcau.interop.wrapper import Options, Wrapper, takes


class FromEquinox(Wrapper):
    """An Equinox module, written for one example, as a layer.

    Its arrays are the parameters and `state` is the state. The layer's mode sets the `inference`
    flags, and the example's `rng=` is passed as `key=`.

    Args:
        state: For a module called as `output, state = module(x, state)`.
        axis_name: The name by which the module's collectives know the batch. By default, that of
            its `BatchNorm` layers, which need the batch in training only.
        options: `pools`, `method`, `shared` and the keywords for each mode, as for `FromLinen`.
    """

    params: dict[str, jax.Array]
    state: dict[str, jax.Array] = jaxcau.state()

    def __init__(
        self,
        module: eqx.Module,
        state: eqx.nn.State | None = None,
        *,
        axis_name: Hashable | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(module, eqx.Module):
            raise TypeError(
                f"FromEquinox takes an equinox.Module, not {type(module).__name__}. Unpack the "
                "result of make_with_state: FromEquinox(module, state)."
            )
        if (state is not None or _find(module, eqx.nn.StateIndex)) and not isinstance(
            state, eqx.nn.State
        ):
            raise TypeError(
                f"{type(module).__name__} needs an eqx.nn.State, but got {type(state).__name__}. "
                "Build both with eqx.nn.make_with_state, and pass both."
            )
        if axis_name is None:
            axis_name = _batch_norm_axis(module)
            options.setdefault("pools", "training")
        if not is_partly_training(_inference_flags(module)):
            module = eqx.nn.inference_mode(module, False)
        # The initial values in a StateIndex are not parameters.
        self.params, module_blueprint = pack(eqx.nn.delete_init_state(module))
        self.state, state_blueprint = pack(state)
        settings = Options(batched=False, axis_name=axis_name, **options)
        self._set_source(module, settings, (module_blueprint, state_blueprint))

    def unwrap(self) -> tuple[Module, eqx.nn.State | None]:
        """`(module, state)`, with the layer's values and in its mode."""
        module_blueprint, state_blueprint = self._parts
        module = module_blueprint.fill(self.params)
        module = module if self.training else eqx.nn.inference_mode(module)
        return module, state_blueprint.fill(self.state)

    def _run(
        self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree], rng: jax.Array | None
    ) -> tuple[PyTree, Self]:
        module, state = self.unwrap()
        method = getattr(module, self._options.method)
        if self.training and self._mode_keywords(method):
            for part in _parts_in_evaluation(module):
                hold_in_evaluation(part)
        kwargs = self._keywords(method, kwargs)
        if "key" not in kwargs and _wants_key(method, rng):
            kwargs["key"] = rng
        if state is None:
            return method(*args, **kwargs), self
        if takes(method, "state"):
            result = method(*args, state=state, **kwargs)
        else:
            result = method(*args, state, **kwargs)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and isinstance(result[1], eqx.nn.State)):
            raise TypeError(
                f"{self.source.label} is given a state, so it must return (output, state). Put "
                "several outputs in one tuple."
            )
        output, state = result
        return output, self.replace(state=pack(state)[0])


def _wants_key(method: Callable[..., PyTree], rng: jax.Array | None) -> bool:
    parameters = inspect.signature(method).parameters.values()
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    return takes(method, "key") or (takes_any and rng is not None)


def _find(module: eqx.Module, cls: type) -> list[Module]:
    parts = jax.tree.leaves(module, is_leaf=lambda part: isinstance(part, cls))
    return [part for part in parts if isinstance(part, cls)]


def _inference_flags(module: eqx.Module) -> list[bool]:
    paths = jax.tree.leaves_with_path(module)
    return [leaf for path, leaf in paths if getattr(path[-1], "name", None) == "inference"]


def _parts_in_evaluation(module: eqx.Module) -> Iterator[eqx.Module]:
    """The modules below this one that have an `inference` flag, and nothing in them that trains."""
    for part in jax.tree.leaves(module, lambda x: x is not module and isinstance(x, eqx.Module)):
        if isinstance(part, eqx.Module):
            yield from _parts_in_evaluation(part)
            if getattr(part, "inference", None) is True and all(_inference_flags(part)):
                yield part


def _batch_norm_axis(module: eqx.Module) -> Hashable | None:
    names: set[Hashable] = set()
    for norm in _find(module, eqx.nn.BatchNorm):
        is_several = isinstance(norm.axis_name, tuple | list)
        names.update(norm.axis_name if is_several else [norm.axis_name])
    if len(names) > 1:
        raise ValueError(
            f"The BatchNorm layers of {type(module).__name__} name several axes: "
            f"{sorted(map(str, names))}. Say which is the batch with axis_name=."
        )
    return next(iter(names), None)
