use super::*;
use crate::schedule::{Length, rates};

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
    assert_eq!((published.imgsz, published.max_size, published.weights.as_str()), (None, Some(1333), "coco"));
    assert_eq!(recipe("backbone=resnet18.a1_in1k").weights, "imagenet");
    assert_eq!(recipe("weights=none").rcnn.unwrap().freeze_at, 0);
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
        ("model=yolov9", "choose from"),
        ("weight_decy=1", "did you mean `weight_decay`"),
        ("model=yolov8n backbone=resnet50", "no key `backbone`"),
        ("batch=4 group=5", "`group` is 5; it must be from 1 to 4"),
        ("batch=0", "`batch` is 0"),
        ("lr=nan", "`lr` is NaN"),
        ("warmup=3", "needs a unit"),
        ("imgsz=10", "must be from 64"),
        ("model=tdan imgsz=native", "cannot be native"),
        ("min_size=[]", "at least one `min_size`"),
        ("rcnn.roi_regions=0", "`rcnn.roi_regions` is 0"),
    ] {
        let message = resolve(Choices::default(), settings).unwrap_err().to_string();
        assert!(message.contains(words), "{settings}: {message}");
    }
}

#[test]
fn every_key_is_documented() {
    let manual = include_str!("../../../../docs/recipe.md");
    for settings in ["model=yolov8n steps=1", "model=ssd-mobilenet", "model=faster-rcnn", "model=tdan"] {
        for key in choices::flatten(recipe(settings).to_toml().unwrap().parse().unwrap()).keys() {
            assert!(manual.contains(&format!("`{key}`")), "docs/recipe.md lacks `{key}`");
        }
    }
}
