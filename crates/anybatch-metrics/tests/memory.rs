//! The stated bound against the kernel's count. Alone in its process, so that no other test moves the peak.
#![cfg(target_os = "linux")]

use anybatch_dataset::{Object, Role};
use anybatch_metrics::{Detection, Evaluator};

fn status_bytes(field: &str) -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.trim().trim_end_matches(" kB").parse::<u64>().unwrap() * 1024
}

#[test]
fn peak_memory_is_within_the_bound_and_near_it() {
    // Three classes is the worst case: every detection is kept, and each class has the longest list to rank.
    let (images, classes) = (10_000, 3);
    let xyxy = |index: u32| [index as f32, 0.0, index as f32 + 40.0, 40.0];
    let object = |index| Object { xyxy: xyxy(index), class: index % 3, area: 1600.0, role: Role::Ordinary };
    let detection = |index| Detection { xyxy: xyxy(index), score: 1.0 / index as f32, class: index % 3 };
    let crowded: Vec<_> = (0..10_000).map(|index| Object { class: 0, ..object(index % 10) }).collect();
    let truth: Vec<_> = (0..10).map(object).collect();
    let detections: Vec<_> = (1..=300).map(detection).collect();

    let before = status_bytes("VmRSS:");
    let mut evaluator = Evaluator::new(classes, 100);
    for _ in 1..images {
        evaluator.add(&truth, &detections);
    }
    evaluator.add(&crowded, &detections);
    assert!(evaluator.finish().stats[0].is_some());
    let used = status_bytes("VmHWM:") - before;

    let bound = Evaluator::memory_bytes(images, detections.len(), classes, 100);
    assert!(bound * 3 / 4 < used && used <= bound, "{used} bytes were used, and the bound is {bound}");
}
