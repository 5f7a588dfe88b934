import sys

from helpers import ROOT, call


def test_an_optimiser_starts_under_the_fixtures_without_the_other_files_imports():
    """As when one file is run alone, and nothing has loaded torch's compiler yet."""
    test = (
        "tests/paper/test_appendix.py::test_more_clusters_than_dimensions_can_be_white_and_centred"
    )
    assert "1 passed" in call(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", ROOT / test)
