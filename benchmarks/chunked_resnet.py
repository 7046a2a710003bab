"""A ResNet-18 of jaxcau's own layers under `vmap_chunked`, differentiated from outside."""

from collections.abc import Iterator

from benchmarks import models
from benchmarks.measuring import MIB, ON_CPU, Compiled, Row, duration, normal, race

TITLE = "ResNet-18 under vmap_chunked"
WIDTH, COUNT = (8, 256) if ON_CPU else (64, 4096)


def run() -> Iterator[Row]:
    args = models.resnet(WIDTH), normal(COUNT, 32, 32, 3)
    whole, size = Compiled.of(models.training_step(), *args), COUNT // 16
    plans = {
        f"chunk {size}": {"chunk_size": size},
        f"chunk {size // 4}": {"chunk_size": size // 4},
        f"chunk {size}, `recompute=False`": {"chunk_size": size, "recompute": False},
        f"chunk {size}, `recompute=True`": {"chunk_size": size, "recompute": True},
        "a limit of a third": {"memory_limit": whole.memory // 3},
        "a limit of a tenth": {"memory_limit": whole.memory // 10},
    }
    compiled = {
        name: Compiled.of(models.training_step(**own), *args) for name, own in plans.items()
    }
    times = race({"vmap": whole} | compiled, 3)
    for name, own in compiled.items():
        source = f"{duration(times[name])} / {duration(times['vmap'])}; "
        source += f"{own.memory / MIB:.0f} / {whole.memory / MIB:.0f} MiB"
        yield Row(
            f"Width {WIDTH}, batch {COUNT}, {name}: time", times[name] / times["vmap"], source
        )
