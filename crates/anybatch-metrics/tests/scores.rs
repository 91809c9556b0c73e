//! Scores against pycocotools' on real data, and against values worked out on paper.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anybatch_dataset::{Object, Refusal, Role};
use anybatch_metrics::{Detection, Evaluator, ResultsFile, Statistics};
use serde_json::{Value, json};

const HERE: [f32; 4] = [0.0, 0.0, 100.0, 100.0];
const THERE: [f32; 4] = [200.0, 0.0, 300.0, 100.0];

fn object(xyxy: [f32; 4], role: Role) -> Object {
    Object { xyxy, class: 0, area: (xyxy[2] - xyxy[0]) * (xyxy[3] - xyxy[1]), role }
}

fn score(truth: &[Object], detections: &[([f32; 4], f32)]) -> Statistics {
    let detections: Vec<_> = detections.iter().map(|&(xyxy, score)| Detection { xyxy, score, class: 0 }).collect();
    let mut evaluator = Evaluator::new(2, 100);
    evaluator.add(truth, &detections);
    evaluator.finish()
}

fn score_json(truth: &Value, results: &Value) -> Result<(Vec<String>, Statistics), Refusal> {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["truth.json", "results.json"].map(|name| folder.path().join(name));
    fs::write(&paths[0], truth.to_string()).unwrap();
    fs::write(&paths[1], results.to_string()).unwrap();
    let file = ResultsFile::read(&paths[0], &paths[1], false)?;
    Ok((file.classes().to_vec(), file.score_boxes(100)?.0))
}

#[track_caller]
fn assert_near(found: Option<f64>, expected: f64) {
    assert!(found.is_some_and(|found| (found - expected).abs() < 1e-9), "{found:?} is not {expected}");
}

fn coco_eval() -> Option<PathBuf> {
    let data = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/coco-eval");
    if !data.is_dir() {
        assert!(std::env::var_os("CI").is_none(), "CI needs {}", data.display());
        // The test harness would swallow `eprintln!`.
        std::io::stderr().write_all(format!("SKIPPED: there is no {}\n", data.display()).as_bytes()).unwrap();
        return None;
    }
    Some(data)
}

#[test]
fn cocoapi_demo_results_score_as_in_pycocotools_whatever_the_ids() {
    let Some(data) = coco_eval() else { return };
    let read = |name| serde_json::from_slice::<Value>(&fs::read(data.join(name)).unwrap()).unwrap();
    let expected: [f64; 12] = serde_json::from_value(read("expected_stats.json")["bbox"].take()).unwrap();
    let mut truth = read("instances_val2014_100.json");
    let mut results = read("instances_val2014_fakebbox100_results.json");
    let check = |truth: &Value, results: &Value| {
        let (classes, scores) = score_json(truth, results).unwrap();
        assert_eq!((classes.len(), scores.per_class.len()), (80, 80));
        for (found, expected) in scores.stats.into_iter().zip(expected) {
            assert_near(found, expected);
        }
    };
    check(&truth, &results);

    let change = |entries: &mut Value, key: &str, new: fn(u64) -> Value| {
        for entry in entries.as_array_mut().unwrap() {
            entry[key] = new(entry[key].as_u64().unwrap());
        }
    };
    let (reversed, named) = (|id| json!(u64::MAX - id), |id| json!(format!("class {id}")));
    change(&mut truth["images"], "id", reversed);
    change(&mut truth["categories"], "id", named);
    change(&mut truth["annotations"], "id", |_| json!(0));
    for entries in [&mut truth["annotations"], &mut results] {
        change(entries, "image_id", reversed);
        change(entries, "category_id", named);
    }
    check(&truth, &results);
}

#[test]
fn an_overlap_counts_up_to_its_threshold() {
    // An IoU of exactly 0.75 passes six thresholds of ten.
    let scores = score(&[object(HERE, Role::Ordinary)], &[([0.0, 0.0, 75.0, 100.0], 0.9)]);
    let (six, all) = (Some(0.6), Some(1.0));
    assert_eq!(scores.stats, [six, all, all, None, None, six, six, six, six, None, None, six]);
    assert_eq!(scores.per_class, [six, None]);
}

#[test]
fn scores_rank_detections_and_order_breaks_ties() {
    let truth = [object(HERE, Role::Ordinary)];
    for (wrong, right, ap) in
        [(0.2, 0.9, 1.0), (0.9, 0.2, 0.5), (-0.0, 0.0, 0.5), (-2.0, -1.0, 1.0), (f32::NAN, -1.0, 1.0)]
    {
        assert_near(score(&truth, &[(THERE, wrong), (HERE, right)]).stats[0], ap);
    }
    assert_near(score(&truth, &[([f32::NAN; 4], 0.9), (HERE, 0.5)]).stats[0], 0.5);
    assert_near(score(&truth, &[]).stats[0], 0.0);
}

#[test]
fn only_the_best_detections_count() {
    for (wrong, recalls) in [(0, [1.0, 1.0, 1.0]), (9, [0.0, 1.0, 1.0]), (99, [0.0, 0.0, 1.0]), (100, [0.0; 3])] {
        let detections = [vec![(HERE, 0.1)], vec![(THERE, 0.9); wrong]].concat();
        assert_eq!(score(&[object(HERE, Role::Ordinary)], &detections).stats[6..9], recalls.map(Some));
    }
}

#[test]
fn a_crowd_absorbs_whatever_lies_inside_it() {
    let truth = [object(HERE, Role::Ordinary), object(THERE, Role::Crowd)];
    let inside = [210.0, 10.0, 220.0, 20.0];
    assert_near(score(&truth, &[(inside, 0.9), (inside, 0.8), (HERE, 0.5)]).stats[0], 1.0);
}

#[test]
fn a_difficult_object_is_neither_found_nor_missed() {
    let truth = [object(HERE, Role::Ordinary), object(THERE, Role::Difficult)];
    assert_near(score(&truth, &[(HERE, 0.5)]).stats[0], 1.0);
    assert_near(score(&truth, &[(THERE, 0.9), (HERE, 0.5)]).stats[0], 1.0);
    assert_near(score(&truth, &[(THERE, 0.9)]).stats[0], 0.0);
    assert_near(score(&truth, &[([210.0, 10.0, 220.0, 20.0], 0.9), (HERE, 0.5)]).stats[0], 0.5);
    assert_eq!(score(&truth[1..], &[(THERE, 0.9)]).stats, [None; 12]);
}

#[test]
fn results_are_checked_and_keep_their_precision() {
    let truth = json!({
        "images": [{"id": 0}],
        "categories": [{"id": 0, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 9, 9]}],
    });
    let result = |x, score| json!({"image_id": 0, "category_id": 0, "bbox": [x, 0, 9, 9], "score": score});
    assert_near(score_json(&truth, &json!([result(50, 0.5), result(0, 0.5 + 1e-12)])).unwrap().1.stats[0], 1.0);
    assert_near(score_json(&truth, &json!([])).unwrap().1.stats[0], 0.0);

    for (key, value, code) in [
        ("image_id", json!(1), "unknown-image"),
        ("category_id", json!(1), "class-out-of-range"),
        ("score", json!(null), "bad-object"),
    ] {
        let mut bad = result(0, 0.5);
        bad[key] = value;
        assert_eq!(score_json(&truth, &json!([bad])).unwrap_err().findings[0].code, code);
    }
}

#[test]
fn an_ignored_region_excuses_a_detection_of_any_class() {
    let found = [(THERE, 0.9), (HERE, 0.8)].map(|(xyxy, score)| Detection { xyxy, score, class: 1 });
    let ap_with = |role| {
        let mut evaluator = Evaluator::new(2, 100);
        evaluator.add(&[Object { class: 1, ..object(HERE, Role::Ordinary) }, object(THERE, role)], &found);
        evaluator.finish().stats[0].unwrap()
    };
    assert!((ap_with(Role::Ignored) - 1.0).abs() < 1e-9 && (ap_with(Role::Crowd) - 0.5).abs() < 1e-9);
}
