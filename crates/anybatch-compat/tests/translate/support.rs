use std::fs;
use std::path::Path;

use anybatch_compat::{NoteKind, Translation, translate};
use anybatch_recipe::{Choices, Facts, Holds, Recipe};
use tempfile::TempDir;

/// Flags of `anybatch train` that are no part of the recipe.
const PLACEMENT: [&str; 8] =
    ["out", "devices", "workers", "no-cache", "eval-every", "checkpoint-every", "resume", "memory"];

/// `line` is what follows `anybatch compat`.
pub(crate) fn attempt(line: &str) -> Result<Translation, String> {
    let words = shlex::split(line).unwrap();
    let mut parts = words[1..].splitn(2, |word| word == "--");
    let (theirs, ours) = (parts.next().unwrap(), parts.next().unwrap_or_default());
    translate(words[0].parse().unwrap(), theirs, ours).map_err(|refusal| refusal.to_string())
}

#[track_caller]
pub(crate) fn assert_refused(line: &str, words: &[&str]) {
    let refusal = attempt(line).map(|translation| translation.command_line()).unwrap_err();
    assert!(words.iter().all(|word| refusal.contains(word)), "{line}\n{refusal}");
}

/// A translation, with the recipe that its printed command gives for 1,000 images of four classes.
pub(crate) struct Run {
    pub(crate) translation: Translation,
    pub(crate) recipe: Recipe,
}

#[track_caller]
pub(crate) fn run(line: &str) -> Run {
    let translation = attempt(line).unwrap();
    let words = shlex::split(&translation.command_line()).unwrap();
    assert_eq!(words[2..], translation.arguments);
    let (mut choices, mut assignments) = (Choices::default(), Vec::new());
    for flag in words[3..].chunk_by(|_, next| !next.starts_with("--")) {
        match (&flag[0][2..], &flag[1..]) {
            ("set", [assignment]) => assignments.push(assignment),
            ("augment", [preset]) => choices.set_augment(preset.parse().unwrap()),
            ("freeze", layers) => choices.set("freeze", layers.to_vec()),
            ("min-size", sides) => choices.assign(&format!("min_size=[{}]", sides.join(","))).unwrap(),
            (name, _) if PLACEMENT.iter().any(|known| name.split('=').next() == Some(known)) => {}
            (name, values) => choices.assign(&format!("{}={}", name.replace('-', "_"), values.concat())).unwrap(),
        }
    }
    for assignment in assignments {
        choices.assign(assignment).unwrap();
    }
    let (data, classes) = (Path::new(&words[2]), &["a", "b", "c", "d"].map(String::from));
    let facts = Facts { data, classes, train_images: 1000, holds: Holds::ClipsWithSmallFrames, on_gpu: true };
    Run { recipe: choices.resolve(&facts).unwrap(), translation }
}

impl Run {
    /// Each of `wanted` is `KEY=VALUE`, with the value in TOML.
    #[track_caller]
    pub(crate) fn assert_keys(&self, wanted: &str) {
        let recipe = toml::Value::try_from(&self.recipe).unwrap();
        for (key, value) in wanted.split_whitespace().map(|pair| pair.split_once('=').unwrap()) {
            let found = key.split('.').try_fold(&recipe, |table, name| table.get(name));
            assert_eq!(found, Some(&value.parse().unwrap()), "{key} in {}", self.translation.command_line());
        }
    }

    /// The values of a flag, joined by spaces.
    pub(crate) fn flag(&self, name: &str) -> Option<String> {
        let mut flags = self.translation.arguments.chunk_by(|_, next| !next.starts_with("--"));
        flags.find(|flag| flag[0] == name).map(|flag| flag[1..].join(" "))
    }

    #[track_caller]
    pub(crate) fn assert_noted(&self, kind: NoteKind, setting: &str, words: &str) {
        let notes = &self.translation.notes;
        let mut about = notes.iter().filter(|note| note.settings.iter().any(|name| name.contains(setting)));
        assert!(about.any(|note| note.kind == kind && note.text.contains(words)), "{setting}: {notes:#?}");
    }
}

pub(crate) struct Scratch(TempDir);

impl Scratch {
    pub(crate) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(crate) fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    pub(crate) fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).and_then(|()| fs::write(&path, contents)).unwrap();
        path
    }

    /// Three training images of one size. Returns the path of their `data.yaml`.
    pub(crate) fn yolo_data(&self, width: u32, height: u32) -> String {
        self.write("images/.keep", "");
        for index in 0..3_u8 {
            self.write(&format!("labels/{index}.txt"), "0 0.5 0.5 0.5 0.5");
            let image = image::RgbImage::from_pixel(width, height, [index; 3].into());
            image.save(self.path(&format!("images/{index}.png"))).unwrap();
        }
        self.write("data.yaml", "train: images\nnames: [ball]\n")
    }
}
