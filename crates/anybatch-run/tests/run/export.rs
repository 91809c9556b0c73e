//! What is exported where, and what is refused. The fake's model is the size that it was asked for.

use std::fs;
use std::path::PathBuf;

use anybatch_core::Result;
use anybatch_run::{ExportJob, export};
use tempfile::TempDir;

use crate::fake::{Fake, train_with, write_data};

struct Run(TempDir, Fake);

impl Run {
    fn of(settings: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        write_data(&folder.path().join("data")).unwrap();
        train_with(&folder, &[], &[settings, &["steps=0"]].concat(), "never", false).0.unwrap();
        Self(folder, Fake::default())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Each file's name and content.
    fn export(&self, format: &str, out: &str, imgsz: Option<&str>) -> Result<Vec<String>> {
        let imgsz = imgsz.map(|size| size.parse().unwrap());
        let job = ExportJob {
            batch: None,
            run: self.path("run"),
            format: format.into(),
            out: Some(self.path(out)),
            imgsz,
            opset: None,
            trusts_code: false,
        };
        let shown = |file: &PathBuf| {
            format!("{}: {}", file.strip_prefix(self.0.path()).unwrap().display(), fs::read_to_string(file).unwrap())
        };
        Ok(export(&job, &self.1, &self.1)?.iter().map(shown).collect())
    }

    fn warnings(&self) -> String {
        std::mem::take(&mut self.1.0.lock().unwrap().warnings).join("\n")
    }
}

#[test]
fn each_format_has_its_files_and_its_size() {
    let ssd = Run::of(&["model=ssd-mobilenet", "imgsz=200"]);
    let files = ssd.export("pytorch-ssd", "new", None).unwrap();
    assert_eq!(files, ["new/ssd-mobilenet.pth: 200x200", "new/labels.txt: BACKGROUND\nthing\n"]);

    let yolo = Run::of(&["model=yolov8n", "imgsz=128x90"]);
    assert_eq!(yolo.export("ultralytics", "a.pt", None).unwrap(), ["a.pt: 128x90"]);
    assert_eq!(yolo.export("onnx", "a.onnx", Some("70")).unwrap(), ["a.onnx: 96x96", "labels.txt: thing\n"]);
    assert!(yolo.warnings().contains("70x70 is padded to 96x96"));

    let rcnn = Run::of(&["model=faster-rcnn", "imgsz=native"]);
    let files = rcnn.export("detectron2", "a.pkl", None).unwrap();
    assert_eq!(files, ["a.pkl: no size", "a.yaml: VERSION: 2", "labels.txt: thing\n"]);
}

#[test]
fn a_refusal_writes_nothing() {
    let [ssd, yolo] = ["model=ssd-mobilenet", "model=yolov8n"].map(|model| Run::of(&[model, "imgsz=300"]));
    let timm = Run::of(&["model=faster-rcnn", "backbone=resnet18", "imgsz=native"]);
    for (run, format, out, imgsz, words) in [
        (&ssd, "detectron2", "new/a.pth", None, "choose onnx or pytorch-ssd"),
        (&ssd, "pytorch-ssd", "new/labels.txt", None, "a file name of its own"),
        (&ssd, "pytorch-ssd", "data/a.pth", None, "inside the dataset"),
        (&yolo, "ultralytics", "new/a.pth", None, "ends in .pt"),
        (&timm, "detectron2", "new/a.pth", None, "cannot hold faster-rcnn on resnet18"),
        (&timm, "onnx", "new/a.onnx", None, "one input size"),
    ] {
        let refusal = run.export(format, out, imgsz).unwrap_err().to_string();
        assert!(refusal.contains(words) && !run.path(out).exists() && !run.path("new").exists(), "{refusal}");
    }
}

#[test]
fn only_an_earlier_export_in_the_run_is_replaced() {
    let run = Run::of(&["model=ssd-mobilenet"]);
    let refusal = |out| run.export("pytorch-ssd", out, None).unwrap_err().to_string();
    fs::write(run.path("labels.txt"), "cat\n").unwrap();
    assert!(refusal("a.pth").contains("labels.txt exists with other content"));
    assert_eq!(fs::read_to_string(run.path("labels.txt")).unwrap(), "cat\n");
    assert!(refusal("run/last.safetensors").contains("part of the run"));
    for out in ["run", "run", "new"] {
        run.export("pytorch-ssd", out, None).unwrap();
    }
    assert!(refusal("new").contains("exists; delete it"));
}
