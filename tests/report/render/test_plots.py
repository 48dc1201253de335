from xml.etree import ElementTree

from durabench.records.sizes import GIB
from durabench.report.render.plots.galleries import strategy_galleries, trend_galleries
from tests.report.canned import DISK, MEMORY, baselines, loaded, timings, typical


def texts(galleries):
    return {
        gallery.title: [list(ElementTree.fromstring(plot.svg).itertext()) for plot in gallery.plots]
        for gallery in galleries
    }


def test_memory_is_left_out_of_the_plot_of_durability(tmp_path):
    plots = texts(strategy_galleries(loaded(tmp_path, typical() + typical(MEMORY))))
    (scatter,) = plots["Stall against time to durable"]
    assert {"disk (ext4), 2 GiB", "durable+async", "safe", "unsafe"} <= set(scatter)
    assert {"77%", "50%"} <= set(plots["Share of raw speed"][0])
    assert "final flush" in plots["Where the time goes"][0]


def test_trends_appear_when_the_results_have_them(tmp_path):
    records = [DISK, *timings("x", 1)]
    assert trend_galleries(loaded(tmp_path, records)) == []
    records += timings("x", 3, size_bytes=8 * GIB) + timings("x", 0.5, ranks=2)
    records += timings("x", 2, size_bytes=8 * GIB, ranks=4)
    records += [t for n in range(20) for t in timings("x", 1, jitter=[1], sustained_at_s=60 * n)]
    plots = texts(trend_galleries(loaded(tmp_path, records)))
    assert {"2 GiB", "8 GiB"} <= set(plots["Time against bank size"][0])
    titles = {text for plot in plots["Throughput against ranks"] for text in plot if "disk" in text}
    assert titles == {"disk (ext4), 2 GiB", "disk (ext4), 8 GiB", "disk (ext4), 2 GiB a rank"}
    assert "Minutes since the first save" in plots["Throughput over time"][0]


def test_times_of_zero_can_be_drawn(tmp_path):
    records = [DISK, *baselines(0, 0), *timings("x", 0), *timings("x", 0, size_bytes=1)]
    results = loaded(tmp_path, records)
    assert len(strategy_galleries(results) + trend_galleries(results)) == 4
