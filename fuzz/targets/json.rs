//! labelme, VIA, Create ML and Label Studio.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("", &["a.json"], bytes));
