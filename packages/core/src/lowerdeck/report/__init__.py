"""What the compiler tells its users."""

from lowerdeck.report.fallbacks import Fallback, refuse_unsupported
from lowerdeck.report.operator_page import operator_page
from lowerdeck.report.summary import Report, build_report

__all__ = ["Fallback", "Report", "build_report", "operator_page", "refuse_unsupported"]
