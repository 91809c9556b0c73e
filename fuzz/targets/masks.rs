//! Mask images, and the list of their classes.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("", &["classes.txt", "a_mask.png"], bytes));
