//! A label map and a record.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("a.record", &["a.pbtxt", "a.record"], bytes));
