//! A pseudo-terminal behind a symbolic link, as a serial adapter is behind its name.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::pty;
use nix::sys::termios::{self, SetArg};
use tokio::net::unix::pipe::{Receiver, Sender};

use crate::Address;

/// The name that a driver opens. It is removed on drop.
pub struct Link {
    path: PathBuf,
    terminal: PathBuf,
}

/// The instrument's end. Dropping it unplugs the adapter.
pub struct Cable {
    pub commands: Receiver,
    pub replies: Sender,
    /// While no one holds the driver's end, reading the instrument's end fails.
    _driver_end: OwnedFd,
}

pub fn open(link: &Path) -> io::Result<(Link, Cable)> {
    let pty::OpenptyResult { master, slave } = pty::openpty(None, None)?;
    // A copy is closed on exec, so a child process cannot keep the cable plugged in.
    let (master, driver_end) = (master.try_clone()?, slave.try_clone()?);
    fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut modes = termios::tcgetattr(&driver_end)?;
    termios::cfmakeraw(&mut modes);
    termios::tcsetattr(&driver_end, SetArg::TCSANOW, &modes)?;

    let link = Link {
        path: std::path::absolute(link)?,
        terminal: nix::unistd::ttyname(&driver_end)?,
    };
    if link.path.is_symlink() {
        fs::remove_file(&link.path)?;
    }
    symlink(&link.terminal, &link.path)?;
    let cable = Cable {
        commands: Receiver::from_owned_fd_unchecked(master.try_clone()?)?,
        replies: Sender::from_owned_fd_unchecked(master)?,
        _driver_end: driver_end,
    };
    Ok((link, cable))
}

impl Link {
    pub fn address(&self) -> Address {
        Address::Serial(self.path.display().to_string())
    }
}

impl Drop for Link {
    /// Removes the link, because the system will give the terminal's number to another program.
    fn drop(&mut self) {
        if fs::read_link(&self.path).is_ok_and(|target| target == self.terminal) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
