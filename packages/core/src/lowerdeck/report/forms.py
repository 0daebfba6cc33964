"""The part of the report that says which form each layer got."""

from typing import Any

from lowerdeck.backend import Choice, Choices, Site
from lowerdeck.report.ports import indented_table


def choices_to_dict(choices: Choices) -> dict[str, Any]:
    """Return every choice between equal forms as data that JSON can hold."""
    sites = [
        {
            "kind": site.kind,
            "layer": site.layer,
            "places": _places(choice),
            "form": choice.form,
            "default": site.default,
            "forms": list(site.forms),
        }
        for site, choice in choices.made.items()
    ]
    return {"basis": choices.basis, "sites": sites}


def format_choices(choices: Choices) -> list[str]:
    """Return a table of the forms, or nothing if a cost model chose them all."""
    if not choices.basis:
        return []
    if not choices.made:
        return ["Forms: no layer has a choice of forms."]
    rows = [_row(site, choice) for site, choice in choices.made.items()]
    return [f"Forms: {choices.basis}.", *indented_table(rows)]


def _places(choice: Choice) -> list[str]:
    return [origin.module or origin.source for origin in choice.origins]


def _row(site: Site, choice: Choice) -> tuple[str, ...]:
    first, *others = _places(choice)
    place = f"{first} and {len(others)} more" if others else first
    return (
        site.kind,
        place,
        choice.form,
        f"instead of {site.default}" * (choice.form != site.default),
    )
