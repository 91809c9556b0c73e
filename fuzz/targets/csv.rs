//! Open Images' and TensorFlow's CSV.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("a.csv", &["a.csv"], bytes));
