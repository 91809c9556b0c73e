//! The commands on the pages of `docs/from` are what the translation gives. They name files in the working directory,
//! so this test has a process to itself.

use std::collections::BTreeSet;
use std::path::Path;
use std::{env, fs};

use anybatch_compat::{Tool, translate};

/// The insides of a page's fenced blocks in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn native(words: &[String]) -> Vec<String> {
    let mut parts = words[1..].splitn(2, |word| word == "--");
    let (theirs, ours) = (parts.next().unwrap(), parts.next().unwrap_or_default());
    shlex::split(&translate(words[0].parse().unwrap(), theirs, ours).unwrap().command_line()).unwrap()
}

#[test]
fn each_page_shows_what_its_command_becomes() {
    let folder = tempfile::TempDir::new().unwrap();
    env::set_current_dir(&folder).unwrap();
    fs::create_dir("images").and(fs::create_dir("labels")).unwrap();
    image::RgbImage::new(32, 18).save("images/a.png").unwrap();
    fs::write("labels/a.txt", "0 0.5 0.5 0.5 0.5").and(fs::write("data.yaml", "train: images\nnames: [ball]")).unwrap();

    let mut shown = BTreeSet::new();
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/from").read_dir().unwrap() {
        let page = fs::read_to_string(file.unwrap().path()).unwrap();
        blocks(&page, "protobuf").for_each(|config| fs::write("pipeline.config", config).unwrap());
        for block in blocks(&page, "sh") {
            let lines: Vec<_> = block.replace("\\\n", "").lines().map(|line| shlex::split(line).unwrap()).collect();
            let [original @ .., compat, train] = &lines[..] else { panic!("no pair of commands in\n{block}") };
            assert_eq!(compat[..2], ["anybatch", "compat"]);
            assert_eq!(native(&compat[2..]), *train, "{block}");
            // The tool's own arguments, as they are, give the same.
            for original in original {
                let theirs = &original[if original[0].starts_with("python") { 2 } else { 1 }..];
                let ours = &compat[compat.iter().position(|word| word == "--").unwrap_or(compat.len())..];
                assert_eq!(native(&[&compat[2..3], theirs, ours].concat()), *train, "{block}");
                shown.insert(compat[2].clone());
            }
        }
    }
    assert_eq!(shown, Tool::ALL.map(|tool| tool.to_string()).into());
}

#[test]
fn the_table_of_batches_is_true() {
    let rows = include_str!("../../../docs/from/ultralytics.md").lines().filter(|line| line.contains("| `--batch "));
    let pairs: Vec<Vec<_>> = rows.map(|row| row.split('`').skip(1).step_by(2).collect()).collect();
    assert!(!pairs.is_empty());
    for pair in pairs {
        let words = shlex::split(&format!("yolo train data=d model=yolov8n {}", pair[0])).unwrap();
        assert!(native(&words).join(" ").contains(&format!("{} ", pair[1])), "{pair:?}");
    }
}
