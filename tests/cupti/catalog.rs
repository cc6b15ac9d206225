//! The catalog, on NVIDIA's own library with no driver.

use std::assert_matches;

use gpuprof::Error;
use gpuprof::counters::{Catalog, MetricKind, Preset};
use sim::{Cupti, Test};

pub fn tests() -> Vec<Test> {
    let on = |name: &str, release: Cupti, test: fn()| {
        let body = move || {
            let library = release.library().unwrap_or_else(|error| crate::loading::unavailable(error));
            // SAFETY: the test's process has no other thread.
            unsafe { std::env::set_var("GPUPROF_CUPTI_LIB", library) };
            test();
        };
        Test::new(format!("catalog::{name} [{release}]"), body).without_node().simulator_only()
    };
    let mut tests =
        vec![on("the_newest_cupti_needs_a_driver", Cupti::V13_5, the_newest_cupti_needs_a_driver)];
    tests.push(on("metrics_that_do_not_mix_are_named", Cupti::V13_0, metrics_that_do_not_mix_are_named));
    for release in [Cupti::V12_6, Cupti::V13_1] {
        tests.push(on("metrics_are_found_and_described", release, metrics_are_found_and_described));
        tests.push(on("mistakes_get_the_nearest_names", release, mistakes_get_the_nearest_names));
        tests.push(on("presets_schedule_on_every_chip", release, presets_schedule_on_every_chip));
    }
    tests
}

fn metrics_are_found_and_described() {
    let catalog = Catalog::for_chip(" gh100 ").unwrap();
    assert!(catalog.search("").unwrap().len() > 3000);
    let names =
        |pattern| catalog.search(pattern).unwrap().into_iter().map(|metric| metric.name).collect::<Vec<_>>();
    assert_eq!(names("DRAM__bytes_*"), ["dram__bytes_read.sum", "dram__bytes_write.sum"]);
    assert!(names("lookups that hit").contains(&"lts__t_sector_hit_rate.ratio".to_owned()));
    assert!(names("no such thing").is_empty());

    let bytes = catalog.describe("dram__bytes").unwrap();
    assert_eq!((&*bytes.name, bytes.kind, &*bytes.unit), ("dram__bytes.sum", MetricKind::Counter, "byte"));
    assert!(catalog.suffixes(&bytes).unwrap().contains(&".sum.per_second".to_owned()));
    assert_eq!(catalog.describe("dram__bytes.sum.per_second").unwrap().unit, "byte/second");
    assert_eq!(catalog.describe("dram__bytes.avg.pct_of_peak_sustained_active").unwrap().unit, "percent");
    assert_eq!(
        catalog.describe("ctc.triagecompute.ctc__rx_bytes.sum").unwrap().name,
        "CTC.TriageCompute.ctc__rx_bytes.sum"
    );

    assert_eq!(catalog.passes(["sm__ctas_launched.sum"]).unwrap(), 1);
    let both = "sm__throughput.avg.pct_of_peak_sustained_elapsed,gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed";
    assert!(catalog.passes([both]).unwrap() > 5);

    // Loading that library would double the time of a search.
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libnvperf_target"));
}

fn metrics_that_do_not_mix_are_named() {
    let error =
        Catalog::for_chip("GH100").unwrap().passes(["nvlrx__bytes.sum,sm__ctas_launched.sum"]).unwrap_err();
    assert_matches!(&error, Error::InvalidInput(why) if why.contains("sm__ctas_launched.sum") && why.contains("NVLink"));
}

fn mistakes_get_the_nearest_names() {
    let catalog = Catalog::for_chip("GA100").unwrap();
    let nearest = |typed: &str| match catalog.passes([typed]) {
        Err(Error::UnknownMetric { nearest, .. }) => nearest,
        other => panic!("{other:?}"),
    };
    assert_eq!(nearest("dram_bytes_red.sum.per_second")[0], "dram__bytes_read.sum.per_second");
    assert_eq!(nearest("sm__throughput")[0], "sm__throughput.avg.pct_of_peak_sustained_elapsed");
    assert_eq!(nearest("lts__t_sector_hit_rate.pcnt")[0], "lts__t_sector_hit_rate.pct");
    for hopeless in ["zzzzzz", "a\0b", "é.é.é.é.é", &"x".repeat(1 << 20)] {
        assert!(nearest(hopeless).is_empty());
    }
    assert_matches!(Catalog::for_chip("H100"), Err(Error::InvalidInput(why)) if why.contains("GH100"));
}

fn presets_schedule_on_every_chip() {
    let chips = Catalog::chips().unwrap();
    let modern: Vec<_> =
        chips.iter().filter(|chip| ["TU", "GA", "AD", "GH", "GB"].contains(&&chip[..2])).collect();
    assert!(modern.len() >= 18, "{chips:?}");
    let fullest = Catalog::for_chip("GH100").unwrap();
    for chip in modern {
        let catalog = Catalog::for_chip(chip).unwrap();
        for &preset in Preset::ALL {
            // The chips of Jetson and DGX Spark have no DRAM counters.
            let lacking = if chip.ends_with(['B', 'C']) && preset == Preset::Memory { 3 } else { 0 };
            assert_eq!(
                preset.metrics(&catalog).len() + lacking,
                preset.metrics(&fullest).len(),
                "{preset} on {chip}"
            );
            assert!(
                catalog
                    .passes([preset.to_string()])
                    .unwrap_or_else(|error| panic!("{preset} on {chip}: {error}"))
                    >= 1
            );
        }
    }
}

fn the_newest_cupti_needs_a_driver() {
    crate::loading::require_no_driver();
    let error = Catalog::for_chip("GH100").unwrap_err();
    assert!(
        matches!(error, Error::Setup(_)) && error.to_string().contains("nvidia-cuda-cupti==13.1"),
        "{error}"
    );
}
