"""The relay. A message passes through these, in order:

    api/           takes the request, and checks who sent it
    intake/        accepts or refuses it, with the help of
      shaping/       which runs templates/ and splitting/ over documents/
    queue/         keeps its messages on the disk
    dispatch/      decides who goes next, and what each result does
    destinations/  makes the request or sends the mail

proxy/ passes calls on and queues nothing. config/ reads the flow file, admin/ looks at flows and
steers them, insulation/ keeps one flow from holding up another, and server/ runs it all.
"""
