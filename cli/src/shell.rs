//! What is said to the person at the shell, and commands that they can paste.

use std::env;
use std::fmt::Display;
use std::path::Path;

use crate::client::output;

/// Lines on stdout.
pub fn say(text: impl Display) {
    text.to_string().lines().for_each(output::line);
}

/// Lines on stderr.
pub fn remark(text: impl Display) {
    text.to_string().lines().for_each(output::note);
}

/// A command line that runs this program with `arguments`, from any folder.
pub fn command(arguments: &[&str]) -> String {
    let called = env::args_os().next().unwrap_or_default();
    let was_on_path = Path::new(&called).components().count() == 1;
    let program = match env::current_exe() {
        Ok(path) if !was_on_path => path.into_os_string(),
        _ => called,
    };
    let mut words = vec![quote(&program.to_string_lossy())];
    words.extend(arguments.iter().map(|word| quote(word)));
    words.join(" ")
}

/// One word of a POSIX shell.
fn quote(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:,@".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
