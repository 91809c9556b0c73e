//! Writes one image to stdout as the loader sees it: rows of 8-bit RGB, with no header.
//!
//! `decode IMAGE WIDTH HEIGHT ORIENTATION`, where the size is that of the upright image.

use std::error::Error;
use std::io::Write;
use std::sync::Arc;

use anybatch_dataset::{Sample, Size};
use anybatch_loader::{Config, Loader};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [path, width, height, orientation] = &arguments[..] else {
        return Err("usage: decode IMAGE WIDTH HEIGHT ORIENTATION".into());
    };
    let size = Size::new(width.parse()?, height.parse()?);
    let sample = Sample { orientation: orientation.parse()?, ..Sample::new(path.as_ref(), size, &[]) };
    let config = Config::new(size, 1);
    for batch in Loader::evaluation(Arc::new([sample].into_iter().collect()), config) {
        std::io::stdout().write_all(&batch?.pixels)?;
    }
    Ok(())
}
