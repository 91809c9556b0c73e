//! Scores pairs of files, a line a pair: `cargo run -p anybatch-metrics --example score -- TRUTH RESULTS...`.
#![allow(clippy::print_stdout, clippy::print_stderr)]

use std::process::ExitCode;

fn main() -> ExitCode {
    let paths: Vec<_> = std::env::args_os().skip(1).collect();
    for [truth, results] in paths.as_chunks().0 {
        match anybatch_metrics::score_files(truth.as_ref(), results.as_ref()) {
            Ok((_, scores)) => {
                println!("{}", serde_json::json!({"stats": scores.stats, "per_class": scores.per_class}));
            }
            Err(refusal) => {
                eprintln!("{refusal}");
                return ExitCode::from(2);
            }
        }
    }
    ExitCode::SUCCESS
}
