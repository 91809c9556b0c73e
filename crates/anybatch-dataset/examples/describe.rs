//! Prints what a dataset is read as: `cargo run -p anybatch-dataset --example describe -- DATA [--objects]`.
#![allow(clippy::print_stdout, clippy::print_stderr)]

use std::process::ExitCode;

use anybatch_dataset::Options;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let Some(data) = arguments.first() else {
        eprintln!("usage: describe DATA [--objects]");
        return ExitCode::from(2);
    };
    let dataset = match anybatch_dataset::open(data.as_ref(), &Options { masks: true, ..Options::default() }) {
        Ok(dataset) => dataset,
        Err(refusal) => {
            eprintln!("{refusal}");
            return ExitCode::from(2);
        }
    };
    println!("{}: {:?}", dataset.format, dataset.classes);
    for (name, split) in [("train", &dataset.train), ("val", &dataset.val), ("test", &dataset.test)] {
        println!("{name}: {} images, {} objects, {} masks", split.len(), split.objects().len(), split.masks());
        if arguments.iter().any(|argument| argument == "--objects") {
            for sample in split.samples() {
                println!("  {} {}", sample.path.file_name().unwrap_or_default().display(), sample.size);
                for object in sample.objects {
                    println!("    {} {:?} {:?}", object.class, object.xyxy, object.role);
                }
            }
        }
    }
    for warning in anybatch_dataset::summarise(&dataset.warnings) {
        eprintln!("warning: {warning}");
    }
    ExitCode::SUCCESS
}
