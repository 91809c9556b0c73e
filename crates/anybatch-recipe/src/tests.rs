use std::path::Path;

use anybatch_core::Result;

use super::*;

/// For 1,000 images of three classes.
fn resolve(mut choices: Choices, settings: &str) -> Result<Recipe> {
    settings.split_whitespace().try_for_each(|setting| choices.assign(setting))?;
    let classes = ["a", "b", "c"].map(String::from);
    choices.resolve(&Facts {
        data: Path::new("data"),
        classes: &classes,
        train_images: 1000,
        holds: Holds::Boxes,
        on_gpu: false,
    })
}

fn recipe(settings: &str) -> Recipe {
    resolve(Choices::default(), settings).unwrap()
}

fn lr_at(recipe: &Recipe, steps: &[u64]) -> Vec<f64> {
    let rounded = |step: &u64| (rates(recipe, Length::of(recipe, 1000), *step).lr * 1e9).round() / 1e9;
    steps.iter().map(rounded).collect()
}

#[test]
fn yolo_follows_ultralytics_and_the_user_always_wins() {
    let auto = recipe("model=yolov8n batch=10");
    assert_eq!((auto.optimizer, auto.lr, auto.group), (Optimizer::Adamw, 0.001_429, 10));
    assert_eq!(lr_at(&auto, &[0, 5000, 5099]), [0.0, 0.000_721_645, 0.000_721_645]);
    assert_eq!(recipe("model=yolov8n epochs=1000").optimizer, Optimizer::Musgd);
    let chosen = recipe("model=yolov8n lr=0.5 warmup=90ep optimizer=AdamW");
    assert_eq!((chosen.lr, chosen.warmup), (0.5, Span::Epochs(90.0)));
}

#[test]
fn rcnn_follows_detectron2s_schedule_at_any_length() {
    let published = recipe("steps=270000");
    assert_eq!(lr_at(&published, &[0, 500, 1000, 211_000, 251_000]), [0.000_02, 0.010_01, 0.02, 0.002, 0.000_2]);
    assert_eq!(lr_at(&recipe("steps=100"), &[10, 77, 78, 93]), [0.02, 0.02, 0.002, 0.000_2]);
    assert_eq!((published.imgsz, published.max_size, published.weights.as_str()), (None, Some(1333), "pretrained"));
    assert_eq!(recipe("backbone=resnet18.a1_in1k").weights, "imagenet");
    assert_eq!(recipe("weights=none").keys()["rcnn.freeze_at"], 0.into());
    assert_eq!(recipe("backbone=resnet18.a1_in1k weights=pretrained").weights, "imagenet");
}

#[test]
fn ssd_follows_pytorch_ssd_unless_it_starts_from_scratch() {
    let tuned = recipe("model=ssd-mobilenet epochs=60");
    assert_eq!((tuned.optimizer, lr_at(&tuned, &[0, 50 * 250])), (Optimizer::Sgd, vec![0.01, 0.005]));
    let fresh = recipe("model=ssd-mobilenet weights=none");
    assert_eq!((fresh.optimizer, fresh.lr, fresh.backbone_lr_factor), (Optimizer::Adamw, 0.001, 1.0));
}

#[test]
fn a_written_recipe_gives_the_same_again_and_flags_override_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for settings in ["model=yolov8s min_size=480", "model=ssd-mobilenet steps=5 group=2", "imgsz=320", "seed=3"] {
        let first = recipe(settings);
        std::fs::write(&file, first.to_toml().unwrap()).unwrap();
        assert_eq!(Recipe::read(file.path()).unwrap(), first);
        assert_eq!(resolve(Choices::from_file(file.path()).unwrap(), "").unwrap(), first);
    }
    let changed = resolve(Choices::from_file(file.path()).unwrap(), "batch=28 steps=9 imgsz=640").unwrap();
    assert_eq!((changed.group, changed.epochs, changed.min_size, changed.seed), (28, None, None, 3));
}

#[test]
fn a_mistake_is_named_with_its_remedy() {
    for (settings, words) in [
        ("model=yolov11n", "the nearest names are yolo11n, "),
        ("model=yolo26n-obb", "oriented boxes"),
        ("model=facebook/detr-resnet-50", "write hf:facebook/detr-resnet-50"),
        ("model=centernet", "anybatch.Detector"),
        ("weight_decy=1", "did you mean `weight_decay`"),
        ("model=yolov8n backbone=resnet50", "no key `backbone`"),
        ("batch=4 group=5", "`group` is 5; it must be from 1 to 4"),
        ("batch=0", "`batch` is 0"),
        ("balance=3", "`balance`: invalid type"),
        ("lr=nan", "`lr` is NaN"),
        ("warmup=3", "needs a unit"),
        ("imgsz=10", "must be from 64"),
        ("model=tdan imgsz=native", "cannot be native"),
        ("min_size=[]", "at least one `min_size`"),
        ("rcnn.roi_regions=1.5", "must be a whole number"),
        ("rcnn.rpn_negative_iou=0.8", "from 0 to 0.7"),
        ("model=tdan augment.mosaic=1", "must be 0 for this model"),
        ("model=own.py", "write own.py:Name"),
        ("rcnn.roi_regions=0", "`rcnn.roi_regions` is 0"),
    ] {
        let message = resolve(Choices::default(), settings).unwrap_err().to_string();
        assert!(message.contains(words), "{settings}: {message}");
    }
}

#[test]
fn a_key_of_format_1_is_an_alias_and_the_later_choice_wins() {
    assert_eq!(recipe("weights=coco rcnn.roi_positive_share=1"), recipe("rcnn.roi_positive_fraction=1.0"));
    let (file, today) = (tempfile::NamedTempFile::new().unwrap(), recipe("model=ssd-mobilenet"));
    let text = today.to_toml().unwrap().replace("neg_pos_ratio", "negatives_a_positive").replace("pretrained", "coco");
    std::fs::write(&file, text.replace("format_version = 2", "format_version = 1")).unwrap();
    assert_eq!(Recipe::read(file.path()).unwrap(), today);
    for key in ["loss.neg_pos_ratio", "loss.negatives_a_positive"] {
        let changed = resolve(Choices::from_file(file.path()).unwrap(), &format!("{key}=5")).unwrap();
        assert_eq!(changed.differences(&today), ["loss.neg_pos_ratio is 5.0, not 3.0"]);
    }
}

struct Own;

impl ModelCode for Own {
    fn describe_model(&self, _: &str) -> Result<String> {
        Ok(r#"{"name": "/code/own.py:Own", "stride": 8, "masks": true, "nms": false, "resize": "pad",
            "defaults": {"steps": 7, "augment": {"hue": 0.1}}, "options": {"sizes": [1, 2]}, "open_options": ["head"]}"#
            .into())
    }

    /// The config is the source's name, which shows whether the source or the stored config was read.
    fn describe_source(&self, _: &str, name: &str, config: Option<&str>) -> Result<String> {
        let architecture = serde_json::json!({"kinds": ["segment"], "stride": 64, "config": config.unwrap_or(name)});
        Ok(serde_json::json!({"name": name, "architecture": architecture, "defaults": {"imgsz": "256"}}).to_string())
    }
}

#[test]
fn an_own_model_is_imported_only_when_named_or_trusted() {
    let own = |mut choices: Choices, settings: &str, trusts| {
        settings.split_whitespace().try_for_each(|setting| choices.assign(setting))?;
        resolve(choices.with_model_code(trusts, &Own)?, "")
    };
    let first = own(Choices::default(), "model=own.py:Own options.head=wide", false).unwrap();
    assert_eq!((first.steps, first.augment.hue, first.spec.input.stride), (Some(7), 0.1, 8));
    assert_eq!(first.to_json()["options"], serde_json::json!({"head": "wide", "sizes": [1, 2]}));
    let unknown = own(Choices::default(), "model=own.py:Own options.depth=3", false).unwrap_err();
    assert!(unknown.to_string().ends_with("its keys are options.sizes, options.head"), "{unknown}");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, first.to_toml().unwrap()).unwrap();
    let stored = || Choices::from_file(file.path()).unwrap();
    for untrusted in [stored(), stored().over(stored()), Choices::default().over(stored())] {
        assert!(own(untrusted, "", false).unwrap_err().to_string().contains("--trust-code"));
    }
    assert!(Recipe::read(file.path()).unwrap().with_model_code(false, &Own).is_err());
    assert_eq!(own(stored(), "", true).unwrap(), first);
    assert_eq!(own(stored(), "model=own.py:Own", false).unwrap(), first);
}

fn from_source(mut choices: Choices, settings: &str) -> Result<Recipe> {
    settings.split_whitespace().try_for_each(|setting| choices.assign(setting))?;
    resolve(choices.with_model_code(false, &Own)?, "")
}

#[test]
fn a_recipe_keeps_its_sources_architecture_until_another_model_is_named() {
    let first = from_source(Choices::default(), "model=/layouts/own.yaml").unwrap();
    assert_eq!((first.spec.task, first.spec.input.stride), (TaskName::InstanceSegmentation, 64));
    assert_eq!((first.short_model_name().as_str(), first.size_limit().unwrap().width), ("own", 256));

    let file = tempfile::NamedTempFile::new().unwrap();
    let text = first.to_toml().unwrap().replace("config = \"/layouts/own.yaml", "config = \"earlier");
    std::fs::write(&file, &text).unwrap();
    let (read, stored) = (Recipe::read(file.path()).unwrap(), || Choices::from_file(file.path()).unwrap());
    assert_eq!((&read.spec, &read), (&first.spec, &from_source(stored(), "").unwrap()));
    let again = from_source(stored(), "model=/layouts/own.yaml").unwrap();
    assert_eq!(read.differences(&again), ["architecture is not the one that own.yaml has now"]);
    assert_eq!(from_source(stored(), "model=yolo11n").unwrap().architecture, None);

    for (old, new) in [("\"segment\"", "\"pose\""), ("stride = 64", "stride = 0"), ("[architecture]", "[other]")] {
        std::fs::write(&file, text.replace(old, new)).unwrap();
        assert!(Recipe::read(file.path()).is_err(), "{new}");
    }
}

#[test]
fn a_missing_file_may_name_a_built_in_model() {
    for (name, model, weights) in [("yolo11n.pt", "yolo11n", "pretrained"), ("yolo26s-seg.yaml", "yolo26s-seg", "none")]
    {
        let found = from_source(Choices::default(), &format!("model={name}")).unwrap();
        assert_eq!(found, recipe(&format!("model={model} weights={weights}")));
    }
    assert!(from_source(Choices::default(), "model=yolo11s-semi-finetuned.yaml").is_ok());
    let pose = from_source(Choices::default(), "model=yolo11n-pose.pt").unwrap_err().to_string();
    assert!(pose.contains("pose models"), "{pose}");
}

#[test]
fn every_key_of_every_model_is_documented() {
    let manual = concat!(include_str!("../../../docs/recipe.md"), include_str!("../../../docs/inception.md"));
    for spec in built_in() {
        for key in recipe(&format!("model={} steps=1", spec.name)).keys().keys() {
            assert!(manual.contains(&format!("`{key}`")), "the manual lacks `{key}`");
        }
    }
}
