"""Results of an earlier format, read as today's. The file itself is never changed."""

from typing import Any

from fedcohort_server.results import FORMAT

# Format 1 interpolated each curve at these points.
_GRID = [point / 100 for point in range(101)]


def migrated(results: dict[str, Any]) -> dict[str, Any]:
    if results["format"] == 1:
        for model in results["models"].values():
            if "selected" in model:
                model["search"] = "site"
            for curve in (own for arm in model["curves"].values() for own in arm.values()):
                curve |= {"thresholds": _GRID[:-1], "false_positive_rate": _GRID, "recall": _GRID}
        return results
    if results["format"] != FORMAT:
        raise ValueError(f"it has format {results['format']}; this release reads 1 to {FORMAT}")
    return results
