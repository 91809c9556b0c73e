//! YOLO's configuration and rows.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("data.yaml", &["data.yaml", "a.txt"], bytes));
