//! Publishing, searching and verifying a registry.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Finished, labfabric, run};

struct Desk(TempDir);

impl Desk {
    /// The index `north`, with a device at each level of trust.
    fn new() -> Self {
        let desk = Self(TempDir::new().unwrap());
        let keys = ["index", "author", "maker", "stranger"].map(|it| desk.key(it));
        let listed = |key: &str| format!("[[key]]\nkey_id = '{key}'\nowner = 'o'\nbinding = 'b'\n");
        let list = String::from_iter(keys[..3].iter().map(|key| listed(key))) + "vendor = 'acme'\n";
        desk.found("north", &list);
        for (id, signer) in [
            ("acme:a", ""),
            ("acme:b", "stranger"),
            ("acme:c", "author"),
            ("acme:d", "maker"),
            ("other:e", "maker"),
        ] {
            let file = desk.device("north", id, "unsigned");
            if !signer.is_empty() {
                (desk.typed(&format!("registry sign {file} --key {signer}.key"))).success();
            }
        }
        desk.typed("registry build north --key index.key").success();
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn typed(&self, line: &str) -> Finished {
        run(labfabric(&Vec::from_iter(line.split(' '))).current_dir(self.0.path()))
    }

    fn key(&self, name: &str) -> String {
        let said = self.typed(&format!("keygen {name}.key")).success();
        said.trim().to_owned()
    }

    fn found(&self, index: &str, keys: &str) {
        fs::create_dir_all(self.path(index).join("records")).unwrap();
        let head = format!("version = 1\nid = '{index}-registry'\ntitle = 't'\ncontact = 'c'\n");
        fs::write(self.path(index).join("registry.toml"), head + keys).unwrap();
    }

    fn device(&self, index: &str, id: &str, trust: &str) -> String {
        let (vendor, model) = id.split_once(':').unwrap();
        let record = json!({
            "record_type": "device", "id": format!("mhsdevice:{id}"), "trust": trust,
            "registry_id": format!("{index}-registry"), "updated_at": "2026-01-01T00:00:00Z",
            "vendor": {"name": vendor}, "model": model, "capabilities": ["cap.actuation.pump.v1"],
        });
        let file = format!("{index}/records/{model}.json");
        fs::write(self.path(&file), record.to_string()).unwrap();
        file
    }

    fn edit(&self, file: impl Into<PathBuf>, from: &str, to: &str) {
        let path = self.0.path().join(file.into());
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.contains(from), "{text}");
        fs::write(path, text.replace(from, to)).unwrap();
    }

    #[track_caller]
    fn search(&self, words: &str) -> Value {
        let found = self.typed(&format!("registry search --json {words}"));
        serde_json::from_str(&found.success()).unwrap()
    }

    #[track_caller]
    fn assert_invalid(&self, words: &str, saying: &str) {
        let ended = self.typed(&format!("registry verify {words}"));
        let is_refused = ended.code == Some(1) && ended.stdout.contains(saying);
        assert!(is_refused, "{ended:#?}");
    }
}

fn column(page: &Value, name: &str) -> Value {
    let results = page["results"].as_array().unwrap();
    results.iter().map(|it| it[name].clone()).collect()
}

#[test]
fn trust_is_what_the_signatures_prove() {
    let desk = Desk::new();
    let trust = || column(&desk.search("-i north"), "trust");
    let (own, listed) = ("self_signed", "registry_verified");
    let levels = json!(["unsigned", own, listed, "manufacturer_signed", listed]);
    assert_eq!(trust(), levels);
    let trusted = desk.search("-i north --trust registry_verified");
    assert_eq!(trusted["total"], 3);

    desk.device("north", "acme:a", "manufacturer_signed");
    let revoked = "vendor = 'acme'\nrevoked_at = '2026-06-01T00:00:00Z'";
    desk.edit("north/registry.toml", "vendor = 'acme'", revoked);
    desk.typed("registry build north --key index.key").success();
    let levels = json!(["unsigned", own, listed, "unsigned", "unsigned"]);
    assert_eq!(trust(), levels);
    let first = desk.search("-i north")["results"][0].take();
    assert_eq!(first["flags"], json!(["trust_overstated"]));

    // A list of keys that nobody signed vouches for none.
    desk.typed("registry build north").success();
    assert_eq!(trust()[2], own);
}

#[test]
fn an_altered_record_shard_or_key_list_is_found_out() {
    let desk = Desk::new();
    let pinned = format!("north --signed-by {}", desk.key("index"));
    desk.typed(&format!("registry verify {pinned}")).success();
    let stranger = format!("north --signed-by {}", desk.key("stranger"));
    desk.assert_invalid(&stranger, "no key that you named");

    desk.edit("north/records/c.json", "pump", "valve");
    let built = desk.typed("registry build north --key index.key");
    assert!(built.code != Some(0) && built.stderr.contains("a signature does not hold"));
    desk.typed(&format!("registry verify {pinned}")).success();

    desk.edit("north/registry.json", "\"acme\"", "\"other\"");
    desk.assert_invalid(&pinned, "no key that you named");
    desk.assert_invalid("north", "a signature does not hold");

    let shard = fs::read_dir(desk.path("north/shards")).unwrap().next();
    desk.edit(shard.unwrap().unwrap().path(), "pump", "valve");
    desk.assert_invalid("north", "it is not the shard");
}

#[test]
fn a_removal_needs_a_reason_and_leaves_a_tombstone() {
    let desk = Desk::new();
    fs::remove_file(desk.path("north/records/b.json")).unwrap();
    let built = desk.typed("registry build north");
    assert!(built.code != Some(0) && built.stderr.contains("say why with --reason"));
    (desk.typed("registry build north --reason recalled")).success();
    desk.typed("registry build north").success();
    assert_eq!(desk.search("-i north")["total"], 4);
    let listing: Value =
        serde_json::from_slice(&fs::read(desk.path("north/index.json")).unwrap()).unwrap();
    let tombstone = &listing["x-mhs-tombstone"][0];
    assert_eq!(tombstone["id"], "mhsdevice:acme:b");
    assert_eq!(tombstone["reason"], "recalled");
}

/// A web server for a folder, which ends with the tests.
fn publish(folder: PathBuf) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(100) {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
            let path = &head[0].split(' ').nth(1).unwrap()[1..];
            let body = fs::read_to_string(folder.join(path)).unwrap();
            write!(stream, "HTTP/1.0 200 OK\r\n\r\n{body}").unwrap();
        }
    });
    url
}

#[test]
fn several_indexes_are_searched_as_one_page_by_page() {
    let desk = Desk::new();
    desk.found("south", "");
    desk.device("south", "acme:d", "unsigned");
    desk.device("south", "acme:f", "unsigned");
    desk.typed("registry build south").success();
    let both = format!("-i north -i {}", publish(desk.path("south")));

    let disputed = desk.search(&format!("acme:d {both}"));
    let flags = json!([["conflict"], ["conflict"]]);
    assert_eq!(column(&disputed, "flags"), flags);

    let asked = format!("{both} --vendor acme --capability cap.actuation.* --limit 4");
    let first = desk.search(&asked);
    let cursor = first["cursor"].as_str().unwrap();
    let rest = desk.search(&format!("{asked} --cursor {cursor}"));
    assert_eq!(
        (&first["total"], &rest["cursor"]),
        (&json!(6), &json!(null))
    );
    let ids = json!(["mhsdevice:acme:d", "mhsdevice:acme:f"]);
    assert_eq!(column(&rest, "id"), ids);

    let partial = desk.search("-i north -i nowhere");
    assert_eq!(partial["total"], 5);
    assert_eq!(partial["peers_unavailable"].as_array().unwrap().len(), 1);
    let strict = desk.typed("registry search -i north -i nowhere --require-all");
    assert!(strict.code != Some(0) && strict.stderr.contains("nowhere"));
}
