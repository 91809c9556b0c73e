//! KITTI, VisDrone and DOTA.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| anybatch_fuzz::read("", &["a.txt"], bytes));
