#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    labfabric_fuzz::evidence::accepts(input);
});
