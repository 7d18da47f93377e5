"""Reading a guard's report in tests."""

import linecache


def the_finding(guard):
    findings = guard.report.findings
    assert len(findings) == 1, str(guard.report)
    return findings[0]


def line_of(finding):
    assert finding.location, finding
    path, _, number = finding.location.rpartition(":")
    return linecache.getline(path, int(number)).strip()


def what(finding):
    return finding.kind, finding.holder, finding.phase
