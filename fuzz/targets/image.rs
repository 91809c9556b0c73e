//! Image headers.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("data.yaml", &["a.png"], bytes));
