//! A TensorFlow checkpoint: a block of its index and its data file, or a whole index or archive.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read_checkpoint(bytes));
