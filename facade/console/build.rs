//! Lists the files of `web/` for `lib.rs` to embed.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=web");
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("web");
    let (mut unvisited, mut entries) = (vec![root.clone()], Vec::new());
    while let Some(path) = unvisited.pop() {
        let name = path.strip_prefix(&root)?.to_string_lossy().into_owned();
        let is_served = [".js", ".css", ".html", ".svg", ".txt"]
            .iter()
            .any(|it| name.ends_with(it));
        if path.is_dir() {
            for entry in fs::read_dir(&path)? {
                unvisited.push(entry?.path());
            }
        } else if is_served {
            entries.push(format!("({name:?}, include_str!({path:?})),"));
        }
    }
    entries.sort();
    let list = PathBuf::from(env::var("OUT_DIR")?).join("files.rs");
    Ok(fs::write(list, format!("&[{}]", entries.join("\n")))?)
}
