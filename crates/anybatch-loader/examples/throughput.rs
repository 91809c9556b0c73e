//! Prints the CPU time that the loader takes an image, over all its threads, on a dataset's training split.
//!
//! `throughput DATA WIDTH HEIGHT [IMAGES]`. CPU time, unlike wall time, holds up on a busy machine.

#![expect(clippy::print_stdout, reason = "the table is the result")]

use std::error::Error;
use std::ops::ControlFlow;
use std::sync::Arc;

use anybatch_dataset::Size;
use anybatch_loader::{Augment, Config, Fit, Loader, verify};
use cpu_time::ProcessTime;

const BATCH: usize = 2;
const THREADS: usize = 2;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [data, width, height, rest @ ..] = &arguments[..] else {
        return Err("usage: throughput DATA WIDTH HEIGHT [IMAGES]".into());
    };
    let canvas = Size::new(width.parse()?, height.parse()?);
    let steps = rest.first().map_or(Ok(96), |images| images.parse::<usize>())?.div_ceil(BATCH);
    let split = Arc::new(anybatch_dataset::open(data.as_ref())?.train);

    let start = ProcessTime::now();
    if let Some(failure) = verify(&split, THREADS, &|_| ControlFlow::Continue(())).pop() {
        return Err(failure.into());
    }
    println!("{:<12} {:6.2} ms", "decode", start.elapsed().as_secs_f64() * 1e3 / split.len() as f64);

    for (name, fit, augment) in recipes(canvas) {
        let config = Config { canvas, fit, ragged: None, fill: 114, batch: BATCH, threads: THREADS, prefetch: 1 };
        let mebibytes = Loader::memory_bytes(&split, &config, &augment) as f64 / f64::from(1 << 20);
        let start = ProcessTime::now();
        for batch in Loader::training(Arc::clone(&split), config, augment, 0, 0..steps as u64) {
            batch?;
        }
        let milliseconds = start.elapsed().as_secs_f64() * 1e3 / (steps * BATCH) as f64;
        println!("{name:<12} {milliseconds:6.2} ms {mebibytes:7.1} MiB at most");
    }
    Ok(())
}

fn recipes(canvas: Size) -> [(&'static str, Fit, Augment); 5] {
    let flip = Augment { flip: 0.5, ..Augment::default() };
    let jitter = Augment { translate: 0.1, scale: 0.5, hue: 0.015, saturation: 0.7, value: 0.4, ..flip };
    [
        ("none", Fit::Inside(canvas), Augment::default()),
        ("flip", Fit::Inside(canvas), flip.clone()),
        ("affine, HSV", Fit::Inside(canvas), jitter.clone()),
        ("Ultralytics", Fit::Inside(canvas), Augment { mosaic: 1.0, mosaic_until_step: u64::MAX, ..jitter }),
        ("pytorch-ssd", Fit::Stretch, Augment { photometric: 1.0, expand: 0.5, expand_max: 4.0, crop: 1.0, ..flip }),
    ]
}
