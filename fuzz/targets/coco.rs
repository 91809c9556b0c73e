//! COCO's JSON, with polygons and RLE.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("a.json", &["a.json"], bytes));
