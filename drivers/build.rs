//! Lists `profiles/*.toml`, so that bundling a profile takes no more than its file.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=profiles");
    let mut names = Vec::new();
    for entry in fs::read_dir("profiles")? {
        let file = entry?.file_name().to_string_lossy().into_owned();
        names.extend(file.strip_suffix(".toml").map(str::to_owned));
    }
    names.sort();
    let include = |name: &String| {
        format!(r#"include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/profiles/{name}.toml"))"#)
    };
    let texts = names.iter().map(include).collect::<Vec<_>>().join(", ");
    let count = names.len();
    let code = format!(
        "const BUNDLED_NAMES: [&str; {count}] = {names:?};\n\
         const BUNDLED_TEXTS: [&str; {count}] = [{texts}];\n"
    );
    let folder = env::var_os("OUT_DIR").ok_or(io::Error::other("cargo did not set OUT_DIR"))?;
    fs::write(PathBuf::from(folder).join("bundled.rs"), code)
}
