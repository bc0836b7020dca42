"""The settings of what a run reports."""

from rollick.config.section import Section


class ReportConfig(Section):
    verl_names: bool = False
    """Also give each metric the [name that verl has for it](verl.md)."""
