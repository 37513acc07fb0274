//! Shell completions and man pages, from the arguments' own definitions.

use std::path::PathBuf;

use anyhow::Context;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::{Arguments, shell};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a shell's completions
    Completions { shell: Shell },
    /// Print the man page, or write one for each command into a folder
    Man { folder: Option<PathBuf> },
}

pub fn run(command: Command) -> anyhow::Result<()> {
    let (mut definition, mut text) = (Arguments::command(), Vec::new());
    match command {
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut definition, "labfabric", &mut text)
        }
        Command::Man { folder: None } => clap_mangen::Man::new(definition).render(&mut text)?,
        Command::Man {
            folder: Some(folder),
        } => {
            let written = std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(definition, &folder));
            return written.with_context(|| format!("cannot write into {}", folder.display()));
        }
    }
    shell::say(String::from_utf8(text)?.trim_end());
    Ok(())
}
