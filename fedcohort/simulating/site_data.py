"""Reading several sites' own tables on one machine."""

from collections.abc import Mapping
from typing import Any

from fedcohort_client.sources import read_rows
from fedcohort_client.tables import as_source
from fedcohort_client.tables.mapping import read_mapping
from fedcohort_core.errors import InputError
from fedcohort_core.site.rows import Rows
from fedcohort_core.study.study import Study
from fedcohort_strategies.designs.vertical.party import PartyRows
from fedcohort_strategies.designs.vertical.study import VerticalStudy


def read_each(study: Study, data: Mapping[Any, Any], mappings: Any) -> dict[str, Rows]:
    """Read each site's table, and raise InputError with all sites' problems at once.

    mappings: by the site's name, or one for all.
    """
    if not isinstance(mappings, Mapping):
        mappings = dict.fromkeys(data, mappings)
    if strays := [name for name in mappings if name not in data]:
        raise InputError(f'There is a mapping for "{strays[0]}", which is not one of the sites.')
    sites = {}
    problems = []
    for name, source in data.items():
        try:
            mapping = read_mapping(mappings.get(name))
            sites[str(name)] = read_rows(
                study, as_source(source), "its data frame", site=str(name), mapping=mapping
            )
        except InputError as error:
            problems += [f"Site {name}: {line}" for line in str(error).splitlines()]
    if problems:
        raise InputError("\n".join(problems))
    return sites


def read_parties(study: VerticalStudy, data: Any, mappings: Any = None) -> dict[str, PartyRows]:
    """Read both parties' rows of a vertical study.

    data: each party's table by its name, or one table with the columns of both.
    """
    if not isinstance(data, Mapping):
        data = dict.fromkeys(study.parties, data)
    if sorted(study.party(str(name)) for name in data) != sorted(study.parties):
        raise InputError(f"Give one table for each party: {' and '.join(study.parties)}.")
    sites = read_each(study, data, mappings)
    return {study.party(name): rows for name, rows in sites.items() if isinstance(rows, PartyRows)}
