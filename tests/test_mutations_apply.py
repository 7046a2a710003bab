"""The mutations are run by hand, so this notices when the source has moved on."""

from mutations import MUTATIONS, ROOT


def test_each_mutation_finds_its_place_and_its_tests():
    stale = [
        name
        for name, mutation in MUTATIONS.items()
        if (ROOT / "jaxcau" / mutation.source).read_text(encoding="utf-8").count(mutation.old) != 1
        or not (ROOT / "tests" / mutation.tests).exists()
    ]
    assert stale == []
