"""Reports for users: the summary of a compile, diagnostics, profiles and operator pages."""

from lowerdeck.report.fallbacks import Fallback, refuse_unsupported
from lowerdeck.report.operator_page import operator_page
from lowerdeck.report.page import MethodPage, html_report
from lowerdeck.report.profile import Profile
from lowerdeck.report.summary import Report, build_report

__all__ = [
    "Fallback",
    "MethodPage",
    "Profile",
    "Report",
    "build_report",
    "html_report",
    "operator_page",
    "refuse_unsupported",
]
