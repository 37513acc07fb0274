//! The mistakes that can be made in `[text]`.

use super::{ADDRESS, CHECKSUM, Encoding, Identity, ReplyLength, Settings, TEXT};
use crate::address::Station;
use crate::wire::{CheckResult, MAX_WAIT_MS, Message, Protocol, Template};
use crate::wire::{from_latin1, require, require_ms, with_bytes};

const MAX_END_BYTES: usize = 32;
const MAX_ENTRIES: usize = 64;

/// How to write the line end that `text` only names, as manuals do with `CRLF` or `<CR><LF>`.
fn line_end_named(text: &str) -> Option<&'static str> {
    let name = text.replace(|c: char| "<>[]+-/_, ".contains(c), "");
    match name.to_ascii_uppercase().as_str() {
        "CR" => Some(r"\r"),
        "LF" | "NL" => Some(r"\n"),
        "CRLF" | "CRNL" => Some(r"\r\n"),
        "LFCR" => Some(r"\n\r"),
        _ => None,
    }
}

impl Settings {
    /// Whether the profile's encoding has each character of a text that is sent.
    fn encodable(&self, written: &str) -> Result<(), String> {
        let sent = with_bytes(written);
        let is_fine = match self.encoding {
            Encoding::Utf8 => sent.is_ascii() || !written.is_ascii(),
            Encoding::Latin1 | Encoding::Binary => from_latin1(&sent).is_some(),
        };
        let message = "bytes from 80 up need `encoding = \"latin1\"` or `\"binary\"`, \
                       in which each character must fit in one byte";
        is_fine.then_some(()).ok_or(message.into())
    }

    pub(super) fn one_command(&self, command: &str) -> Result<(), String> {
        let is_foreign = |c: &char| !c.is_ascii() && !c.is_alphanumeric() && *c != '°';
        if let Some(c) = command
            .chars()
            .find(is_foreign)
            .filter(|_| !self.is_binary())
        {
            let code = u32::from(c);
            return Err(format!(
                "`{c}` (U+{code:04X}) only looks like a plain character; type it again"
            ));
        }
        if command.trim().is_empty() || self.splits(&with_bytes(command)) {
            return Err("write one command, without its terminator".into());
        }
        self.encodable(command)
    }

    pub(super) fn check_waits(&self) -> CheckResult {
        let complete_ms = self.complete.as_ref().map_or(1, |it| it.timeout_ms);
        for (key, ms, least) in [
            ("timeout_ms", self.timeout_ms, 1),
            ("idle_gap_ms", self.idle_gap_ms.unwrap_or(1), 1),
            ("min_gap_ms", self.min_gap_ms, 0),
            ("gap_after_set_ms", self.gap_after_set_ms, 0),
            ("startup_ms", self.startup_ms, 0),
            ("complete", complete_ms, 1),
        ] {
            require_ms(ms, key, least..=MAX_WAIT_MS)?;
        }
        let is_shorter = self.idle_gap_ms < Some(self.timeout_ms);
        require(is_shorter, &["idle_gap_ms"], "write less than `timeout_ms`")
    }

    pub(super) fn check_ends(&self) -> CheckResult {
        for (key, ends, least) in [
            (
                "send_terminator",
                std::slice::from_ref(&self.send_terminator),
                0,
            ),
            ("reply_terminator", self.reply_terminator.as_slice(), 1),
            ("prompt", self.prompt.as_slice(), 1),
        ] {
            require(
                ends.len() <= MAX_ENTRIES,
                &[key],
                format!("write at most {MAX_ENTRIES}"),
            )?;
            for end in ends {
                let message = format!("write {least} to {MAX_END_BYTES} characters");
                require(
                    (least..=MAX_END_BYTES).contains(&end.len()),
                    &[key],
                    message,
                )?;
                require(
                    !end.contains("\\r") && !end.contains("\\n"),
                    &[key],
                    "this is a backslash and a letter; write \"\\r\" or \"\\n\" in double quotes",
                )?;
                if let Some(meant) = line_end_named(end).filter(|_| key != "prompt") {
                    let message = format!(
                        "these are letters, and not a line end; write \"{meant}\" in double quotes"
                    );
                    return Err((vec![key], message));
                }
                self.encodable(end).map_err(|why| (vec![key], why))?;
            }
        }
        let has_text = !self.prompt.is_empty() || !self.reply_terminator.is_empty();
        let ways = [
            has_text,
            self.idle_gap_ms.is_some(),
            self.reply_length.is_some(),
        ];
        let ways = ways.into_iter().filter(|is_given| *is_given).count();
        require(
            ways <= 1,
            &[self.idle_gap_ms.map_or("reply_length", |_| "idle_gap_ms")],
            "a reply ends in a pause, at a length, or in `reply_terminator` or `prompt`; keep one",
        )?;
        require(
            ways == 1 || !self.is_binary(),
            &["encoding"],
            "say where a reply ends, with `reply_length`, `idle_gap_ms` or `reply_terminator`",
        )?;
        let is_empty = matches!(self.reply_length, Some(ReplyLength::Fixed(0)));
        require(!is_empty, &["reply_length"], "write 1 or more bytes")?;
        let has_prompt = !self.keep_prompt || !self.prompt.is_empty();
        require(has_prompt, &["keep_prompt"], "add the `prompt` to keep")
    }

    pub(super) fn check_frames(&self) -> CheckResult {
        let frames = [
            ("send_frame", &self.send_frame),
            ("reply_frame", &self.reply_frame),
        ];
        let count = |frame: &Option<Template>, name: &str| {
            (frame.iter().flat_map(Template::placeholders))
                .filter(|it| *it == name)
                .count()
        };
        for (key, frame) in frames {
            let Some(template) = frame else { continue };
            let [texts, addresses, checksums] =
                [TEXT, ADDRESS, CHECKSUM].map(|it| count(frame, it));
            require(
                texts == 1
                    && addresses <= 1
                    && checksums <= 1
                    && template.placeholders().count() == texts + addresses + checksums,
                &[key],
                "write `{text}` once; a frame may also have one `{address}` and one `{checksum}`",
            )?;
            require(
                addresses == 0 || self.address.is_some(),
                &[key],
                "add `address`, the one that the instrument has when it is new",
            )?;
            require(
                checksums == 0 || self.checksum.is_some(),
                &[key],
                "add `checksum`, as in `checksum = { kind = \"sum8\" }`",
            )?;
            self.encodable(&template.written)
                .map_err(|why| (vec![key], why))?;
        }
        require(
            self.checksum.is_none() || frames.iter().any(|(_, frame)| count(frame, CHECKSUM) > 0),
            &["checksum"],
            "write `{checksum}` where it stands, in `send_frame` or `reply_frame`",
        )?;
        require(
            (self.address.iter())
                .all(|it| Station::is_unit(it) && count(&self.send_frame, ADDRESS) > 0),
            &["address"],
            "write 1 to 8 letters and digits, and `{address}` where they stand in `send_frame`",
        )
    }

    pub(super) fn check_own_commands(&self) -> CheckResult {
        for (key, query) in [
            ("identity", self.identity.as_ref().map(|it| &it.query)),
            ("error_queue", self.error_queue.as_ref()),
            ("complete", self.complete.as_ref().map(|it| &it.query)),
        ] {
            let checked = query.map_or(Ok(()), |query| self.check_query(query, None));
            checked.map_err(|why| (vec![key, "query"], why))?;
        }
        for (key, steps) in [("wake", &self.wake), ("on_connect", &self.on_connect)] {
            require(
                steps.len() <= MAX_ENTRIES,
                &[key],
                format!("write at most {MAX_ENTRIES}"),
            )?;
            let check = |step: &Message| self.check_message(step).and(step.constant().map(drop));
            steps
                .iter()
                .try_for_each(check)
                .map_err(|why| (vec![key], why))?;
        }
        require(
            self.wake
                .iter()
                .all(|step| step.ack.is_none() && self.identity.is_some()),
            &["wake"],
            "these go ahead of an `identity` query, which discards their replies; \
             for any other command, or one with an `ack`, write `on_connect`",
        )?;
        if let Some(fetch) = &self.fetch {
            require(!fetch.send.is_empty(), &["fetch"], "write what to `send`")?;
            self.encodable(&fetch.send)
                .map_err(|why| (vec!["fetch"], why))?;
        }
        let has_queue = self.no_error.is_none() || self.error_queue.is_some();
        require(
            has_queue,
            &["no_error"],
            "add the `error_queue` that gives this answer",
        )?;
        let marks_its_place = |Identity { query, contains }: &Identity| {
            let marks =
                |part: &String| part.len() >= 3 && part.trim() == part && !query.contains(part);
            !contains.is_empty() && contains.iter().all(marks)
        };
        require(
            self.identity.iter().all(marks_its_place),
            &["identity", "contains"],
            "write at least 3 characters, without spaces around them, that are in the \
             instrument's answer to this query, in no other answer, and not in the query itself",
        )
    }
}
