from xml.etree import ElementTree

from durabench.report.render.junit import junit_xml
from tests.report.canned import DISK, awkward, crashed, loaded


def parsed(folder, records, **more):
    return ElementTree.fromstring(junit_xml(loaded(folder, records, **more)))


def test_unsafe_fails_and_untested_is_an_error(tmp_path):
    root = parsed(tmp_path, [DISK, *crashed("x", io_error="untested", power_cut="lost")])
    cases = {case.get("name"): case[0].tag for case in root.iter("testcase")}
    assert cases == {
        "none": "system-out",
        "kill": "system-out",
        "io-error": "error",
        "power-cut": "failure",
    }
    assert [root.get(count) for count in ("tests", "failures", "skipped", "errors")] == list("4101")
    assert "overwritten in place" in root.find(".//failure").text
    assert "durabench replay" in root.find(".//failure").text


def test_a_run_that_was_cut_short_or_judged_nothing_is_an_error(tmp_path):
    cut_short = parsed(tmp_path, [DISK, *crashed("x")], status=None)
    assert cut_short.get("errors") == cut_short.get("tests") == "5"
    assert parsed(tmp_path, [DISK]).get("errors") == "1"


def test_control_characters_leave_the_xml_well_formed(tmp_path):
    assert "数据" in parsed(tmp_path, awkward()).find("testsuite").get("name")


def test_names_hold_no_absolute_directory_and_keep_targets_apart(tmp_path):
    changes = [
        {"name": "/builds/17/data"},
        {"name": "/mnt/data"},
        {"name": "/tmp/pytest-4", "asked": False},
        {"name": "ext4 image on /mnt/data", "image": True, "host_name": "/mnt/data"},
        {"name": "ext4 image on /tmp/pytest-4", "image": True},
        {"name": "nvme"},
    ]
    targets = [DISK.model_copy(update=change) for change in changes]
    records = [record for target in targets for record in (target, *crashed("x", target))]
    root = parsed(tmp_path, records, wanted=[])
    names = ["data", "data #2", "scratch", "ext4 image on data", "ext4 image", "nvme"]
    assert [suite.get("name") for suite in root] == names
    classes = {case.get("classname") for case in root.iter("testcase")}
    assert classes == {f"x on {name}" for name in names}
    assert "/builds/17/data" in root.find(".//system-out").text
